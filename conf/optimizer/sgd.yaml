name: sgd
lr: ${recipe.sgd_lr}
momentum: 0.0
weight_decay: ${recipe.weight_decay}
