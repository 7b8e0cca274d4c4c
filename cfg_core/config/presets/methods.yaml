# Every guidance method, on the models of fashion-small.
data: {source: fashion-mnist, size: 14}
model: {net: mlp}
train: {steps: 1500, batch_size: 128}
sweep: {p: 0.1, schedule: linear, seeds: 3}
sample:
  w: [1, 1.25, 1.5, 1.75, 2, 2.5, 3, 5]
  count: 2000
  guidance:
    - vanilla
    - cfg
    - classifier
    - autoguidance
    - cfg_zero_star
    - apg
    - {name: cfg, interval: [0.3, 5], label: cfg + interval}
    - {name: cfg, rescale: 0.7, label: cfg + rescale}
    - {name: cfg, weight: rising, label: cfg + rising weight}
