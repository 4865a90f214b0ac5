name: step
warmup_epochs: 0.0
warmup_steps: 0
after: 0.8
factor: 0.1
