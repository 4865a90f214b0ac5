name: one_cycle
warmup_epochs: 0.0
warmup_steps: 0
ratio: 50.0  # as between the paper's bounds of 0.01 and 0.5
