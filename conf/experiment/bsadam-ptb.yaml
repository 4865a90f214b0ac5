# @package _global_
# The Bsadam paper's Figure 6, with the rates of its Table 1.
hydra:
  sweeper:
    params:
      dataset: ptb
      model: lstm
      model.layers: 1,2
      seed: 0,1,2
grids:
  - optimizer=bsadam optimizer.min_lr=5 optimizer.max_lr=100
  - optimizer=sgd optimizer.lr=50
  - optimizer=adam,adagrad optimizer.lr=0.001
