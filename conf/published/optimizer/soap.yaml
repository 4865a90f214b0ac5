# Vyas et al. (2024), as pytorch-optimizer has it.
_target_: pytorch_optimizer.SOAP
lr: 3e-3
weight_decay: 0.01  # decoupled
precondition_frequency: 10
max_precondition_dim: 10000
eps: 1e-8
