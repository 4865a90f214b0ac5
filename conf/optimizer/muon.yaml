# The update is scaled to AdamW's size, so that the two can share a rate.
name: muon
lr: 1e-3
momentum: 0.95
betas: [0.9, 0.999]
eps: 1e-8
weight_decay: 0.01  # decoupled, as in adamw
decay_on: all
