# Yuan et al. (2024), as pytorch-optimizer has it: MARS-AdamW, with the previous batch's gradient.
_target_: pytorch_optimizer.MARS
lr: 3e-3
weight_decay: 0.0  # decoupled
optimize_1d: true  # or biases and norms would have a rate of their own, which nothing tunes
lr_1d: 3e-3
weight_decay_1d: 0.1
gamma: 0.025
eps: 1e-8
search:
  gamma: tag(log,interval(0.005,0.2))
