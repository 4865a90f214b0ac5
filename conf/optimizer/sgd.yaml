name: sgd
lr: ${recipe.sgd_lr}
momentum: 0.0
weight_decay: ${recipe.weight_decay}
decay_on: all
search:
  weight_decay: [0.0, 1e-5, 1e-4, 5e-4, 2e-3]
