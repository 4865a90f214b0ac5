from functools import partial

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from bsbench.report.figures import fit_losses, fit_scores


@pytest.mark.parametrize(
    "fit, sign",
    [(fit_losses, 1), (partial(fit_scores, sign=-1), 1), (partial(fit_scores, sign=1), -1)],
)
def test_a_late_plateau_is_in_view_and_the_start_and_a_spike_are_not(fit, sign):
    steady = np.r_[50, np.linspace(1.2, 1, 99)]
    dropping = np.r_[50, np.full(79, 3), np.full(20, 1.5)]
    dropping[70] = 40
    axes = Figure().subplots()
    fit(axes, [pd.DataFrame(sign * curve) for curve in (steady, steady, dropping)])
    low, high = sorted(sign * limit for limit in axes.get_ylim())
    assert low < 1 and 3 < high < 4
