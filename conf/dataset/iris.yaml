# @package _global_
dataset:
  name: iris
  folds: 10
  block_size: 500
trainer:
  epochs: 1000
  batch_size: null
  error_goal: 0.01
