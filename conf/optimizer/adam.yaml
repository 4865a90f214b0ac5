name: adam
lr: 1e-3
betas: [0.9, 0.999]
eps: 1e-8
weight_decay: ${recipe.weight_decay}
decay_on: all
search:
  betas: [[0.8, 0.95], [0.9, 0.95], [0.9, 0.999], [0.95, 0.999]]
  weight_decay: [0.0, 1e-5, 1e-4, 5e-4, 2e-3]
