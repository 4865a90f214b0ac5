# @package _global_
dataset:
  name: mnist
  mean: [0.1307]
  deviation: [0.3081]
  augment: false
trainer:
  epochs: 100
