name: nesterov
lr: ${recipe.momentum_lr}
momentum: 0.9
weight_decay: ${recipe.weight_decay}
decay_on: all
search:
  momentum: [0.5, 0.8, 0.9, 0.95, 0.98]
  weight_decay: [0.0, 1e-5, 1e-4, 5e-4, 2e-3]
