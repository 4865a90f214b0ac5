name: adam
lr: 1e-3
betas: [0.9, 0.999]
eps: 1e-8
weight_decay: ${recipe.weight_decay}
decay_on: all
