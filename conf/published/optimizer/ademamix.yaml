# Pagliardini et al. (2024), as pytorch-optimizer has it.
_target_: pytorch_optimizer.AdEMAMix
lr: 1e-3
weight_decay: 0.0
weight_decouple: true  # as in the paper
run_length: t_alpha_beta3  # the paper raises alpha and the third beta over the whole run
alpha: 5.0
eps: 1e-8
search:
  alpha: interval(2.0,10.0)
