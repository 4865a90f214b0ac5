name: bsadam
lr: 1e-3
min_lr: null
max_lr: null
schedule: linear
betas: [0.9, 0.999]
eps: 1e-8
fused: false
weight_decay: ${recipe.weight_decay}
decay_on: all
search:
  lr: tag(log,interval(1e-3,0.1))  # its η; the rate that is bracketed is max_lr
