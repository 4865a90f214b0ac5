name: sgd
lr: ${recipe.sgd_lr}
momentum: 0.0
weight_decay: ${recipe.weight_decay}
decay_on: all
search:
  momentum: [0.0]  # with any other it would be sgdm
