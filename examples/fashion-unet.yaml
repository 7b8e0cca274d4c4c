# The README's picture: the fashion preset, cut down to about twenty minutes on a CPU.
data: {source: fashion-mnist}
model: {net: unet}
train: {steps: 1000, batch_size: 64, ema: 0.999, optimiser: muon}
sweep: {p: [0.1, 0.3], schedule: linear, seeds: 3}
sample: {w: [0, 1, 1.5, 2, 3, 5], solver: ab2, count: 1000}
score: {judge_steps: 4000}
