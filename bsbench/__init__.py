"""Compare neural-network optimizers. The optimizers themselves are in `bsbench.optim`."""

lazy from bsbench.loading import load_curves, load_model, load_runs

__all__ = ["load_curves", "load_model", "load_runs"]
