# @package _global_
model:
  hidden: [7]
  activation: logistic
