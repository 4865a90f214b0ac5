# @package _global_
# The Bsadam paper's Figures 1 and 4, with the rates of its Table 1.
hydra:
  sweeper:
    params:
      dataset: cifar10
      model: resnet34,densenet121,senet34
      seed: 0,1,2
grids:
  - optimizer=bsadam optimizer.min_lr=0.01 optimizer.max_lr=0.5
  - optimizer=sgdm optimizer.lr=0.1
  - optimizer=adam,adagrad optimizer.lr=0.001
