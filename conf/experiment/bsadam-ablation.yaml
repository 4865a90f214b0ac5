# @package _global_
# Is it the bounds or their schedule? The paper's baselines get one step decay, while Bsadam's
# bounds amount to a one-cycle schedule. Here the baselines get that one, and a cosine, too.
hydra:
  sweeper:
    params:
      seed: 0,1,2
grids:
  - ${parts.mnist} ${parts.bsadam}
  - ${parts.mnist} ${parts.sgdm}
  - ${parts.mnist} ${parts.adam}
  - ${parts.cifar} ${parts.bsadam}
  - ${parts.cifar} ${parts.sgdm}
  - ${parts.cifar} ${parts.adam}
parts:
  mnist: dataset=mnist model=mlp
  cifar: dataset=cifar10 model=resnet34
  bsadam: optimizer=bsadam optimizer.min_lr=0.01 optimizer.max_lr=0.5
  sgdm: optimizer=sgdm optimizer.lr=0.1 scheduler=step,one_cycle,cosine
  adam: optimizer=adam optimizer.lr=0.001 scheduler=step,one_cycle,cosine
