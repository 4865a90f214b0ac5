name: nesterov
lr: ${recipe.momentum_lr}
momentum: 0.9
weight_decay: ${recipe.weight_decay}
decay_on: all
