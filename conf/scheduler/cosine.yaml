name: cosine
warmup_epochs: 0.0
