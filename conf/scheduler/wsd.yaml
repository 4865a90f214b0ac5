name: wsd
warmup_epochs: 0.0
warmup_steps: 0
