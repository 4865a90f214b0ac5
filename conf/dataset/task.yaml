# @package _global_
# Implied by a task, which brings its own data.
dataset:
  name: task
trainer:
  epochs: 10
