# @package _global_
model:
  hidden: [24]
  activation: logistic
