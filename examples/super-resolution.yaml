# 4× super-resolution of Fashion-MNIST, with the class as a second condition. docs/validation.md has its results.
data:
  source: fashion-mnist
  conditions: [{name: low_resolution, downsample: 4}, label]
model: {net: unet, width: 16}
train: {steps: 1000, batch_size: 64, optimiser: muon}
sweep: {p: 0.15, schedule: linear, seeds: 1}
sample:
  w: {low_resolution: [1, 1.5, 2], label: [0, 1, 2, 4]}
  solver: ab2
  steps: 8
  count: 500
score:
  at_least: {accuracy.label: 0.85}
  at_most: {reconstruction_error: 0.13}
