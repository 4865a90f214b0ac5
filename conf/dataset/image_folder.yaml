# @package _global_
dataset:
  name: image_folder
  path: ???
  size: 32
  mean: null
  deviation: null
  augment: false  # mirroring would spoil digits, letters and signs
trainer:
  epochs: 30
