# Fashion-MNIST at 28×28 with the U-Net. It wants a GPU, or many cores.
data: {source: fashion-mnist}
model: {net: unet}
train: {steps: 5000, batch_size: 128, ema: 0.999, optimiser: muon}
sweep: {p: [0.1, 0.2, 0.5], schedule: [linear, cosine], seeds: 3}
sample: {w: [0, 1, 1.25, 1.5, 1.75, 2, 3, 5], count: 5000}
score: {features: [classifier], judge_steps: 4000}
