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
  skip_unlabelled: false
  merge_classes: null
  merge_categories: null
  sheet: null
  encoding: null
  header: null
  delimiter: null
  decimal: null
trainer:
  epochs: 100
  batch_size: 32
