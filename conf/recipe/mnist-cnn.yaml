# @package _global_
trainer:
  epochs: 75
