# @package _global_
dataset:
  name: digits
  mean: null
  deviation: null
  augment: false
trainer:
  epochs: 30
