# @package _global_
dataset:
  name: yeast
  folds: 10
  block_size: 50
trainer:
  epochs: 2000
  batch_size: null
  error_goal: 0.05
