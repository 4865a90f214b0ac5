# @package _global_
dataset:
  window: 32
