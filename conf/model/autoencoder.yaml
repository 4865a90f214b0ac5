# @package _global_
model:
  name: autoencoder
  hidden: null
recipe:
  # Its loss is a sum over pixels.
  sgd_lr: 0.03
  momentum_lr: 0.01
  weight_decay: 0.0
