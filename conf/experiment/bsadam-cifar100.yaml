# @package _global_
# The Bsadam paper's Figure 5, with the rates of its Table 1.
hydra:
  sweeper:
    params:
      dataset: cifar100
      seed: 0,1,2
grids:
  - model=resnet34,densenet121 optimizer=bsadam optimizer.min_lr=0.05 optimizer.max_lr=1
  - model=senet34 optimizer=bsadam optimizer.min_lr=0.01 optimizer.max_lr=0.5
  - model=resnet34 optimizer=sgdm optimizer.lr=0.3
  - model=densenet121,senet34 optimizer=sgdm optimizer.lr=0.1
  - model=resnet34,densenet121,senet34 optimizer=adam,adagrad optimizer.lr=0.001
