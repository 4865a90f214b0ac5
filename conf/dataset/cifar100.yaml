# @package _global_
dataset:
  name: cifar100
  path: null
  mean: [0.5071, 0.4865, 0.4409]
  deviation: [0.2673, 0.2564, 0.2762]
  augment: true
trainer:
  epochs: 125
recipe:
  weight_decay: 5e-4
