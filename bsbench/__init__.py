"""Compare neural-network optimizers. The optimizers themselves are in `bsbench.optim`."""
