name: format-1
out: reports/format-1
data: {source: digits, size: null, channels: null, flips: false, held_out: 0.2, label_column: null, caption_column: null,
  text_encoder: sentence-transformers/all-MiniLM-L6-v2, range: null, channels_last: null, skip_bad: false}
model: {net: mlp, width: 32, depth: 1, predicts: velocity, pretrained: null, schedule: null, null_label: null}
train: {steps: 60, batch_size: 128, lr: 0.003, warmup: 0.05, weight_decay: 0.0, clip: 1.0, ema: 0.995, time_sampling: uniform,
  accumulate: 1, workers: 1, gpus: null, cpus: null, snapshot_seconds: 120.0}
sweep:
  p: [0.1]
  schedule: [linear]
  seeds: [0, 1]
  model: {}
  train: {}
  trials: null
  early_stop: false
sample:
  w: [1.0, 2.0]
  guidance: [classifier, autoguidance, cfg]
  solver: [midpoint]
  steps: [2]
  grid: [null]
  count: 60
  keep: false
  batch_size: null
score:
  features: [classifier]
  min_accuracy: 0.1
  extrapolate: false
  judge: null
  judge_steps: 150
  confirm: true
