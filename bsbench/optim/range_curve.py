"""Read Bsadam's bounds off the loss curve of a learning-rate range test."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

MIN_POINTS = 10
SMOOTHING_DECADES = 0.25
FLOOR_SHARE = 0.1  # the "floor" is where the loss is within this share of its fall of the minimum
BOUND_RATIO = 30  # max_lr / min_lr; the paper's own ratios are 20 to 50

Floats = NDArray[np.float64]
Reason = Literal["too_short", "flat", "only_rises", "never_rises", "no_learning"]


class NoBoundsError(ValueError):
    """The curve does not show a fall followed by a rise, or no trial learnt."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def find_bounds(lrs: ArrayLike, losses: ArrayLike) -> tuple[float, float]:
    """Return Bsadam's `(min_lr, max_lr)` from the losses of a probe with a rising rate.

    `max_lr` is where the smoothed loss leaves its floor, and `min_lr` is a thirtieth of that.
    Both are rounded to three digits, so that they can be typed back exactly. A probe that
    learns its data by heart reads far too high; `range_test` checks the reading with trials.

    Raises:
        NoBoundsError: The curve has no floor with an end. The message says what to change.

    Example:
        >>> lrs = np.logspace(-4, 1, 501)
        >>> losses = np.interp(np.log10(lrs), [-4, -2, -1, 0], [2, 1, 1, 2])
        >>> find_bounds(lrs, losses)
        (0.0041, 0.123)
    """
    rates, values = np.asarray(lrs, dtype=float), np.asarray(losses, dtype=float)
    if rates.ndim != 1 or rates.shape != values.shape:
        raise ValueError(f"need one loss per rate, got shapes {rates.shape} and {values.shape}")
    if not (np.all(rates > 0) and np.all(np.diff(rates) >= 0)):
        raise ValueError("the rates must be positive and rising")

    finite = np.logical_and.accumulate(np.isfinite(values))
    max_lr = _end_of_floor(rates[finite], values[finite], overflowed=not finite.all())
    return three_digits(max_lr / BOUND_RATIO), three_digits(max_lr)


def start_of_floor(lrs: ArrayLike, losses: ArrayLike) -> float:
    """Return the first rate on the loss's floor or, if it never falls, the last before it rises.

    Unlike the floor's end, this does not move when the probe learns its data by heart.
    """
    finite = np.logical_and.accumulate(np.isfinite(losses))
    rates = np.asarray(lrs, dtype=float)
    if not finite.any():
        return float(rates[0])
    smoothed = smooth(rates[finite], np.asarray(losses, dtype=float)[finite])
    fall = smoothed[0] - smoothed.min()
    if fall <= FLOOR_SHARE * abs(smoothed[0]):
        return float(rates[np.flatnonzero(smoothed <= smoothed[0] + fall)[-1]])
    return float(rates[np.argmax(smoothed <= smoothed.min() + FLOOR_SHARE * fall)])


def three_digits(value: float) -> float:
    return float(f"{value:.3g}")


def smooth(rates: Floats, losses: Floats) -> Floats:
    """Return a running median over a fixed span of rates, whatever the probe's length or ramp."""
    decades = np.log10(rates)
    starts = np.searchsorted(decades, decades - SMOOTHING_DECADES / 2, side="left")
    ends = np.searchsorted(decades, decades + SMOOTHING_DECADES / 2, side="right")
    return np.array([np.median(losses[a:b]) for a, b in zip(starts, ends, strict=True)])


def _end_of_floor(rates: Floats, losses: Floats, overflowed: bool) -> float:
    blew_up = overflowed or (len(losses) > 1 and losses[-1] > losses[0] + abs(losses[0]))
    only_rises = NoBoundsError(
        "only_rises", "the loss rose without falling first; start from a lower rate"
    )
    if len(losses) < MIN_POINTS:
        if blew_up:
            raise only_rises
        message = f"{len(losses)} steps are too few; probe for at least {MIN_POINTS}, ideally 1200"
        raise NoBoundsError("too_short", message)

    smoothed = smooth(rates, losses)
    lowest = int(smoothed.argmin())
    start = float(smoothed[0])
    fall = start - smoothed[lowest]
    # Batch-to-batch scatter alone makes the lowest point lie below the start.
    noise = float(np.median(np.abs(np.diff(losses[: max(lowest, MIN_POINTS)]))))
    if fall <= max(3 * noise, 0.01 * abs(start)):
        too_high = start + max(3 * noise, 0.1 * abs(start))
        if blew_up or smoothed[-1] > too_high:
            # If the loss was flat for two decades of rates, starting lower would not help.
            if np.all(smoothed[rates <= 100 * rates[0]] <= too_high) and rates[-1] > 100 * rates[0]:
                message = "the loss rose before it had time to fall; probe for more steps"
                raise NoBoundsError("too_short", message)
            raise only_rises
        message = "the loss never fell clearly; probe for more steps or up to a higher rate"
        raise NoBoundsError("flat", message)

    # A second floor after a real rise is no place to train, so look no further than that rise.
    risen = np.flatnonzero(smoothed[lowest:] > start - fall / 2)
    end = lowest + int(risen[0]) if len(risen) else len(losses)
    on_floor = smoothed[:end] <= smoothed[lowest] + FLOOR_SHARE * fall
    # A median lags behind a sudden blow-up at the curve's end, so the step's own loss counts too.
    last = max([lowest, *np.flatnonzero(on_floor & (losses[:end] < start))])
    if last == len(losses) - 1 and not blew_up:
        raise NoBoundsError("never_rises", "the loss never rose again; probe up to a higher rate")
    return float(rates[last])
