# @package _global_
dataset:
  name: cifar10
  path: null
  mean: [0.4914, 0.4822, 0.4465]
  deviation: [0.2023, 0.1994, 0.2010]
  augment: true
trainer:
  epochs: 125
recipe:
  weight_decay: 5e-4
