# @package _global_
model:
  hidden: [4, 4]
  activation: logistic
