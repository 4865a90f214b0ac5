# @package _global_
recipe:
  momentum_lr: 0.3
