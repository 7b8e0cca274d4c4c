# scikit-learn's 8×8 digits: no download, and a few minutes on a laptop.
data: {source: digits}
model: {net: mlp, width: 128, depth: 3}
train: {steps: 1500, batch_size: 128}
sweep: {p: [0.1, 0.3], schedule: [linear, cosine], seeds: 3}
sample: {w: [0, 1, 1.25, 1.5, 1.75, 2, 3, 5], count: 1000}
