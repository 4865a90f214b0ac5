"""Where Bsadam's per-element rates lie between its bounds."""

import numpy as np
import torch

from bsbench.optim import Bsadam

QUANTILES = {
    "rate_q05": 0.05,
    "rate_q25": 0.25,
    "rate_q50": 0.5,
    "rate_q75": 0.75,
    "rate_q95": 0.95,
}
SAMPLE_SIZE = 50_000  # the shares count every element; the quantiles use about this many


def rate_statistics(
    optimizer: torch.optim.Optimizer, sample_size: int = SAMPLE_SIZE
) -> dict[str, float]:
    """Extra columns for metrics.csv, as of the latest step. Only Bsadam has any."""
    if not isinstance(optimizer, Bsadam):
        return {}
    phase, lower, upper = optimizer.last_bounds()
    below, above, sample = 1.0, 0.0, np.array([lower])
    if phase < 3:
        below, above, sample = _measure(optimizer, lower, upper, sample_size)
    quantiles = np.quantile(sample.astype(float).clip(lower, upper), list(QUANTILES.values()))
    return {
        "phase": phase,
        "lower_bound": lower,
        "upper_bound": upper,
        "clipped_lower": below,
        "clipped_upper": above,
        **dict(zip(QUANTILES, quantiles.tolist(), strict=True)),
    }


def _measure(
    optimizer: Bsadam, lower: float, upper: float, sample_size: int
) -> tuple[float, float, np.ndarray]:
    elements = sum(state["exp_avg"].numel() for state in optimizer.state.values() if state)
    generator = torch.Generator().manual_seed(0)  # its own, so that measuring changes no run
    counts, samples = [], []
    for rates in optimizer.unclipped_rates():
        counts.append(
            torch.stack([(rates < lower).count_nonzero(), (rates > upper).count_nonzero()])
        )
        if elements > sample_size:
            size = round(rates.numel() * sample_size / elements)
            picks = torch.randint(rates.numel(), (size,), generator=generator)
            rates = rates.take(picks.to(rates.device))
        samples.append(rates.flatten())
    below, above = torch.stack(counts).sum(0).tolist()
    return below / elements, above / elements, torch.cat(samples).cpu().numpy()
