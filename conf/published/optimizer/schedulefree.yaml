# Defazio et al. (2024), from their package. It gets a warm-up, and no schedule.
_target_: schedulefree.AdamWScheduleFree
lr: 2.5e-3
weight_decay: 0.0  # decoupled
warmup_steps: 0  # the scheduler's warm-up takes its place
r: 0.0
weight_lr_power: 2.0
eps: 1e-8
