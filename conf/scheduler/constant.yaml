name: constant
warmup_epochs: 0.0
