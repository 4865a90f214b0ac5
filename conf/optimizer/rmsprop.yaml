name: rmsprop
lr: 0.01
alpha: 0.99
momentum: 0.0
eps: 1e-8
weight_decay: ${recipe.weight_decay}
decay_on: all
search:
  momentum: [0.0, 0.5, 0.9]
  weight_decay: [0.0, 1e-5, 1e-4, 5e-4, 2e-3]
