# @package _global_
model:
  hidden: [16]
  activation: logistic
