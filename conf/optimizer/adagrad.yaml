name: adagrad
lr: 0.01  # the paper's 0.001 barely trains
eps: 1e-10
weight_decay: ${recipe.weight_decay}
decay_on: all
