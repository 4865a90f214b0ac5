"""These torch optimizers stand alone, and work in anyone's own training loop."""

from bsbench.optim.bounds_search import range_test
from bsbench.optim.bsadam import Bsadam
from bsbench.optim.conjugate_gradient import ConjugateGradient
from bsbench.optim.range_curve import NoBoundsError, find_bounds

__all__ = ["Bsadam", "ConjugateGradient", "NoBoundsError", "find_bounds", "range_test"]
