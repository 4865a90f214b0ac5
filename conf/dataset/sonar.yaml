# @package _global_
dataset:
  name: sonar
  folds: 3
  block_size: 150
trainer:
  epochs: 1000
  batch_size: null
  error_goal: 0.1
