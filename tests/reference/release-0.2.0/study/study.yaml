name: study
out: reports/study
engine: local
tracking: true
data:
  source: digits
  size: 6
  channels: null
  flips: false
  held_out: 0.2
  label_column: null
  caption_column: null
  text_encoder: sentence-transformers/all-MiniLM-L6-v2
  range: null
  channels_last: null
  skip_bad: false
  prompts: null
  kind: null
  condition_columns: []
model: {net: mlp, width: 16, depth: 1, predicts: velocity, pretrained: null, schedule: null, null_label: null, checkpoints: null,
  sampler: null, samples: null, classes: null, time: null, velocity_to: null, units: null, codec: null}
train: {steps: 200, batch_size: 128, lr: 0.003, warmup: 0.05, weight_decay: 0.0, clip: 1.0, ema: 0.995, time_sampling: uniform,
  lr_schedule: cosine, optimiser: adamw, bf16: true, accumulate: 1, workers: 1, gpus: null, cpus: 1, snapshot_seconds: 120.0}
sweep:
  p: [0.1]
  schedule: [linear]
  seeds: [0, 1]
  model: {}
  train: {}
  trials: null
  early_stop: false
sample:
  w:
    search: [1.0, 5.0]
  guidance: [cfg]
  solver: [midpoint]
  steps: [3]
  grid: [null]
  count: 100
  keep: false
  batch_size: null
  options: {}
  shift: [1.0]
  ema: [null]
  budget: null
score:
  minimise: null
  maximise: null
  min_accuracy: 0.5
  at_least: null
  at_most: null
  features: [classifier]
  tolerance: 0.1
  extrapolate: false
  judge: null
  judge_steps: 150
  confirm: true
  reference: null
  alignment: null
  neighbours: 5
  metrics: null
  real_count: null
