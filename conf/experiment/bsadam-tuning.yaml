# @package _global_
# The grids and range tests behind the Bsadam paper's Table 1, scored on validation data.
hydra:
  sweeper:
    params:
      dataset.val_fraction: 0.1  # PTB ignores this, having a split of its own
      seed: 0
grids:
  - ${parts.mnist} optimizer=bsadam
  - ${parts.mnist} optimizer=sgdm ${parts.sgd}
  - ${parts.mnist} ${parts.adagrad}
  - ${parts.mnist} ${parts.adam}
  - ${parts.cifar} optimizer=bsadam
  - ${parts.cifar} optimizer=sgdm ${parts.sgd}
  - ${parts.cifar} ${parts.adagrad}
  - ${parts.cifar} ${parts.adam}
  - ${parts.ptb} optimizer=bsadam
  - ${parts.ptb} optimizer=sgd optimizer.lr=0.001,0.01,0.1,1,10,20,50,100
  - ${parts.ptb} ${parts.adagrad}
  - ${parts.ptb} ${parts.adam}
parts:
  mnist: dataset=mnist model=mlp,cnn
  cifar: dataset=cifar10,cifar100 model=resnet34,densenet121,senet34
  ptb: dataset=ptb model=lstm model.layers=1,2
  # The paper goes by decades "and then finer"; 0.03 and 0.3 are our finer steps.
  sgd: optimizer.lr=0.001,0.01,0.03,0.1,0.3,1,10,100
  adagrad: optimizer=adagrad optimizer.lr=0.0005,0.001,0.005,0.01,0.1
  adam: optimizer=adam optimizer.lr=0.0005,0.001,0.005,0.01,0.05
