# Chen et al. (2023), as pytorch-optimizer has it.
_target_: pytorch_optimizer.Lion
lr: 1e-4
weight_decay: 0.0  # decoupled
