# @package _global_
# The Bsadam paper's Figure 3, with the rates of its Table 1.
hydra:
  sweeper:
    params:
      dataset: mnist
      model: mlp,cnn
      seed: 0,1,2
grids:
  - optimizer=bsadam optimizer.min_lr=0.01 optimizer.max_lr=0.5
  - optimizer=sgdm,nesterov optimizer.lr=0.1
  - optimizer=adam optimizer.lr=0.001
  - optimizer=adagrad optimizer.lr=0.001,0.01  # the table's 0.001 looks like a misprint
  - optimizer=rmsprop optimizer.lr=0.01
