# CIFAR-10 with the standard FID. It is sized for GPUs, and needs the inception extra.
data: {source: cifar10, flips: true}
model: {net: unet, width: 128, depth: 2, dropout: 0.1}
train: {steps: 100000, batch_size: 256, lr: 4e-4, warmup: 0.02, ema: 0.9995}
sweep: {p: [0.1, 0.2], schedule: [linear, cosine], seeds: 3}
sample: {w: [1, 1.1, 1.25, 1.5, 2, 3], solver: midpoint, steps: 25, count: 50000}
score: {features: [inception], judge_steps: 20000}
