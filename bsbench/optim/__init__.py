"""Standalone torch optimizers, for anyone's own training loop."""

from bsbench.optim.bsadam import Bsadam
from bsbench.optim.range_curve import NoBoundsError, find_bounds

__all__ = ["Bsadam", "NoBoundsError", "find_bounds"]
