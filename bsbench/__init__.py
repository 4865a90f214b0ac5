"""Compare neural-network optimizers. The optimizers themselves are in `bsbench.optim`."""

lazy from bsbench.api import compare, train
lazy from bsbench.loading import load_comparison, load_curves, load_model, load_runs

__all__ = ["compare", "load_comparison", "load_curves", "load_model", "load_runs", "train"]
