# @package _global_
dataset:
  name: diabetes
  folds: 10
  block_size: 500
trainer:
  epochs: 2000
  batch_size: null
  error_goal: 0.14
