# Fashion-MNIST at 14×14 with a residual MLP.
data: {source: fashion-mnist, size: 14}
model: {net: mlp}
train: {steps: 1500, batch_size: 128}
sweep: {p: [0.1, 0.2, 0.5], schedule: [linear, cosine], seeds: 3}
sample: {w: [0, 1, 1.25, 1.5, 1.75, 2, 3, 5], guidance: [cfg], solver: midpoint, steps: 10, count: 1000}
score: {features: [classifier], min_accuracy: 0.95}
