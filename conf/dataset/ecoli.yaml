# @package _global_
dataset:
  name: ecoli
  folds: 4
  block_size: 400
trainer:
  epochs: 2000
  batch_size: null
  error_goal: 0.02
