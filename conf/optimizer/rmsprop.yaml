name: rmsprop
lr: 0.01
alpha: 0.99
momentum: 0.0
eps: 1e-8
weight_decay: ${recipe.weight_decay}
decay_on: all
