# @package _global_
dataset:
  name: text
  path: ???
  window: 35
  tokens: word
  rare_as_unk: true
  encoding: null
  field: null
  token_bytes: null
  vocabulary: null
trainer:
  epochs: 40
  batch_size: 20
  clip_norm: 0.25  # rates of 50 and 100 need it
recipe:
  sgd_lr: 50.0
  momentum_lr: 5.0
