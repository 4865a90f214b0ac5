name: adamw
lr: 1e-3
betas: [0.9, 0.999]
eps: 1e-8
weight_decay: 0.01  # decoupled, so a recipe's value, which is added to the gradient, would do nothing
decay_on: all
