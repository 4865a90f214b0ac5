# @package _global_
# Small enough for a CPU. GPT-2 small is model.layers=12 model.width=768 model.heads=12
# model.tied=true dataset.window=1024.
model:
  name: transformer
  layers: 2
  width: 64
  heads: 4
  dropout: 0.0
  tied: false
trainer:
  steps: 500
  batch_size: 16
  clip_norm: 1.0
recipe:
  sgd_lr: 1.0
  momentum_lr: 0.1
  # One evaluation of PTB takes about as long as all of these steps.
  steps: 500
  eval_every: 250
