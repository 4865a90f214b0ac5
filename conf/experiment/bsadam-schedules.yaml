# @package _global_
# The Bsadam paper's Figure 7.
hydra:
  sweeper:
    params:
      dataset: cifar10
      model: senet34
      optimizer.schedule: linear,exponential,trigonometric
      seed: 0,1,2
grids:
  - optimizer=bsadam optimizer.min_lr=0.01 optimizer.max_lr=0.5
