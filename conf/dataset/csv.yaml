# @package _global_
dataset:
  name: csv
  path: ???
  target: null
  regression: null
  folds: 5
  ignore: []
  keep: []
  categorical: []
  missing: []
  skip_lines: []
  header: null
  delimiter: null
  decimal: null
trainer:
  epochs: 100
  batch_size: 32
