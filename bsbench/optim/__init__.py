"""Standalone torch optimizers, for anyone's own training loop."""

from bsbench.optim.bsadam import Bsadam
from bsbench.optim.conjugate_gradient import ConjugateGradient
from bsbench.optim.range_curve import NoBoundsError, find_bounds

__all__ = ["Bsadam", "ConjugateGradient", "NoBoundsError", "find_bounds"]
