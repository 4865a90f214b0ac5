"""Find Bsadam's bounds: an SGD probe says where to look, and short trials of Bsadam decide."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, random_split

from bsbench.bracket import LEARNT, Result, has_learnt, walk
from bsbench.optim.bsadam import Bsadam
from bsbench.optim.range_curve import (
    BOUND_RATIO,
    NoBoundsError,
    find_bounds,
    start_of_floor,
    three_digits,
)

PROBE_MOMENTUM = 0.9
STOP_FACTOR = 4  # the probe ends once the loss is this many times its start
STOP_WINDOW = 5  # the loss is the median of this many steps, as one small batch is noisy
TRUSTED_PASSES = 5  # a probe that sees its data more often than this may memorise it

RATE_FACTOR = 3  # from one trial's max_lr to the next
MAX_TRIALS = 8  # keeps the whole search under 6% of a 125-epoch CIFAR run
PROBE_STEPS_PER_TRIAL_STEP = 6
MIN_TRIAL_STEPS = 20
OPENING = 1 / 8  # the share of a trial's steps that follows the real run's schedule
BLOWN_UP = 100  # a trial ends once a loss is this many times its start
MEMORISED = 0.001  # a training loss below this share of the start means memorised data
LEVEL = 0.01  # neighbouring trials whose training losses differ by less are on one plateau
GROWN = 1.1  # a trial that ends at this many times its starting loss had too high a rate
TIE = 0.001  # losses tie within this share of their fall, times the run's length in trials
MAX_LENGTHS = 25  # for ties, a run counts as at most this many trials long
# A run as long as n trials gets the best trial's rate times RATE_SCALE / n^LENGTH_EXPONENT, as
# fitted to the development tasks of scripts/regret.
RATE_SCALE, LENGTH_EXPONENT, MAX_DIVISOR = 1.6, 0.75, 4.5
MIN_CLIMBING_TRIALS = 4  # try higher rates for this many trials, even without improvement
MAX_HELD_OUT = 2000  # examples


class FreshNetwork(NamedTuple):
    """Every fresh network starts from the same untrained weights and sees the same batches."""

    weights: list[Any]  # or groups of them
    # Yields batch losses for ever, leaving each gradient in the weights. It takes the optimizers
    # that will step on the weights, so that it can save and restore them.
    losses: Callable[..., Iterator[float]]
    held_out_loss: Callable[[], float]  # on training examples that `losses` never sees


class Trial(NamedTuple):
    min_lr: float
    max_lr: float
    steps: int
    train_loss: float  # the mean of the last fifth; both losses are infinite if it blew up
    held_out_loss: float


@dataclass
class RangeTest:
    """A range test records what the search for bounds measured, chose and cost."""

    rates: list[float]  # the probe's rates; `losses` has the batch loss at each
    losses: list[float]
    start_loss: float  # of the untrained network
    steps: int  # gradients computed, in all
    reading: float | None = None  # the max_lr that `find_bounds` reads off the probe
    trials: list[Trial] = field(default_factory=list)
    chosen: Trial | None = None
    seconds: float = 0.0

    @property
    def bounds(self) -> tuple[float, float]:
        """Return `(min_lr, max_lr)`, or raise NoBoundsError if no trial was chosen."""
        if self.chosen:
            return self.chosen.min_lr, self.chosen.max_lr
        tried = [trial.max_lr for trial in self.trials]
        message = (
            f"no bounds that were tried made Bsadam learn (max_lr from {min(tried):g} to "
            f"{max(tried):g}, {max(trial.steps for trial in self.trials)} steps each)"
        )
        if self.has_learnt(best := min(self.trials, key=lambda trial: trial.held_out_loss)):
            message += f", but for a little at {best.max_lr:g}, on the edge of blowing up"
        raise NoBoundsError("no_learning", message)

    def has_learnt(self, trial: Trial) -> bool:
        return has_learnt(trial.train_loss, self.start_loss)


def range_test(
    new_model: Callable[[], nn.Module],
    loss: Callable[[nn.Module, Any], Tensor],
    dataset: Dataset,
    *,
    batch_size: int,
    total_steps: int,
    steps_per_epoch: int = 1,
    probe_steps: int = 1200,
    clip_norm: float | None = None,
    collate: Callable[[list], Any] | None = None,
    seed: int = 0,
    **bsadam_options: Any,
) -> RangeTest:
    """Find Bsadam's bounds for a model of your own. Read them from the result's `bounds`.

    Args:
        new_model: Makes an untrained model on its device. It is called after seeding.
        loss: `loss(model, batch)` is the mean over a batch, which it moves to the device.
        dataset: The training examples. A fifth of them, at most 2,000, judge the trials.
        total_steps, steps_per_epoch, bsadam_options: What the real run's `Bsadam` will get.
        probe_steps: A trial takes a sixth of this, and there are at most eight.
        clip_norm, collate: The real run's gradient clipping and `collate_fn`.

    Example:
        >>> inputs = torch.randn(500, 4, generator=torch.Generator().manual_seed(0))
        >>> found = range_test(
        ...     lambda: nn.Linear(4, 1),
        ...     lambda model, batch: (model(batch) - batch[:, :1]).square().mean(),
        ...     inputs, batch_size=50, total_steps=100, probe_steps=300,
        ... )
        >>> min_lr, max_lr = found.bounds
        >>> 0.03 < max_lr < 10
        True
    """
    size = len(dataset)  # type: ignore[arg-type]
    if size < 2:
        raise ValueError(f"need at least 2 examples, got {size}")
    count = held_out_count(size)
    train, held_out = random_split(
        dataset, [size - count, count], torch.Generator().manual_seed(seed)
    )

    def fresh() -> FreshNetwork:
        torch.manual_seed(seed)
        model = new_model().train()
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        # Holding examples out must not leave a last batch of one example, which BatchNorm refuses.
        loader = DataLoader(
            train, batch_size, True, collate_fn=collate, drop_last=len(train) > batch_size
        )

        def losses(*_: torch.optim.Optimizer) -> Iterator[float]:
            for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
                model.zero_grad()
                value = loss(model, batch)
                value.backward()
                if clip_norm is not None:
                    nn.utils.clip_grad_norm_(weights, clip_norm)
                yield value.item()

        @torch.no_grad()
        def held_out_loss() -> float:
            model.eval()
            batches = DataLoader(held_out, batch_size, collate_fn=collate)
            sizes = [min(batch_size, count - start) for start in range(0, count, batch_size)]
            return statistics.fmean([loss(model, batch).item() for batch in batches], sizes)

        return FreshNetwork(weights, losses, held_out_loss)

    started = time.perf_counter()
    with torch.random.fork_rng():  # the caller's random streams go on as if we had not run
        found = search_bounds(
            fresh,
            np.geomspace(1e-5, 1e3, probe_steps).tolist(),
            batches=math.ceil(len(train) / batch_size),
            total_steps=total_steps,
            steps_per_epoch=steps_per_epoch,
            **bsadam_options,
        )
    found.seconds = time.perf_counter() - started
    return found


def held_out_count(training_size: int, most: int = MAX_HELD_OUT) -> int:
    return min(max(training_size // 5, 1), most)


def most_steps(probe_steps: int, total_steps: int) -> int:
    """Return the most steps that `search_bounds` can take."""
    steps, full_length = _trial_lengths(probe_steps, total_steps)
    repeated = full_length if steps < full_length else 0
    return steps // 5 + probe_steps + MAX_TRIALS * (steps + repeated)


def _trial_lengths(probe_steps: int, total_steps: int) -> tuple[int, int]:
    """Return a trial's steps for this run, and for a run too long to shorten its trials."""
    full_length = max(probe_steps // PROBE_STEPS_PER_TRIAL_STEP, MIN_TRIAL_STEPS)
    return max(min(full_length, total_steps), MIN_TRIAL_STEPS), full_length


def search_bounds(
    fresh: Callable[[], FreshNetwork],
    ramp: Sequence[float],
    *,
    batches: int,
    total_steps: int,
    steps_per_epoch: int,
    **options: Any,
) -> RangeTest:
    """Run the probe at the rates in `ramp`, then the trials. An epoch has `batches` batches."""
    steps, full_length = _trial_lengths(len(ramp), total_steps)
    untrained = list(itertools.islice(fresh().losses(), steps // 5))
    losses = _probe(fresh(), ramp, options.get("weight_decay", 0.0))
    rates = list(ramp[: len(losses)])
    found = RangeTest(rates, losses, sum(untrained) / len(untrained), len(untrained + losses))
    with suppress(NoBoundsError):
        found.reading = find_bounds(rates, losses)[1]
    is_trusted = found.reading is not None and len(losses) <= TRUSTED_PASSES * batches
    # Bsadam's m is an average where SGD's momentum is a sum, so it takes ten times the rate.
    first = start_of_floor(rates, losses) / (1 - PROBE_MOMENTUM)
    if found.reading and (is_trusted or found.reading < first):
        first = found.reading

    def run_trial(power: float) -> Trial:
        max_lr = three_digits(first * RATE_FACTOR**power)
        found.trials.append(_trial(fresh(), max_lr, steps, total_steps, steps_per_epoch, options))
        found.steps += found.trials[-1].steps
        return found.trials[-1]

    lengths = max(total_steps / steps, 1)
    found.chosen = _Ladder(found, run_trial, lengths).choose(first_may_stand=is_trusted)
    if not found.chosen and steps < full_length:  # the trials may have been too short to learn
        steps, found.trials = full_length, []
        found.chosen = _Ladder(found, run_trial, lengths).choose(first_may_stand=is_trusted)
    found.trials.sort()
    return found


class _Ladder:
    """A ladder runs trials at the first max_lr times powers of RATE_FACTOR, and chooses one."""

    def __init__(
        self, found: RangeTest, run_trial: Callable[[float], Trial], lengths: float
    ) -> None:
        self.found, self.run_trial = found, run_trial
        self.lengths = lengths  # the real run's steps divided by a trial's
        self.trials = {0: run_trial(0)}  # by power; one trial is reserved for `choose`
        while len(self.trials) < MAX_TRIALS - 1 and (power := self._next()) is not None:
            self.trials[power] = run_trial(power)

    def choose(self, first_may_stand: bool) -> Trial | None:
        best = self._best()
        if best is None:
            return None
        # A longer run does best at a lower rate, and every run needs a margin from divergence.
        divisor = min(self.lengths**LENGTH_EXPONENT / RATE_SCALE, MAX_DIVISOR)
        power = min(self._vertex(best) - math.log(divisor, RATE_FACTOR), max(self._eligible))
        next_fails = best + 1 in self.trials and not self._is_sound(self.trials[best + 1])
        if next_fails or best == max(self.trials):  # an untried higher rate may fail too
            power = min(power, best - 1)
        # Short trials favour quick gains, and so far too low a rate on a deep network.
        if first_may_stand:
            power = max([power, *(each for each in self._safe_powers if each <= 0)])
        candidate = self.trials[int(power)] if power in self.trials else self.run_trial(power)
        # A trial that was merely slow will catch up in a run that is RATE_FACTOR times as long.
        catches_up = (
            power < best and self.lengths >= RATE_FACTOR and self.found.has_learnt(candidate)
        )
        if self._is_sound(candidate) or catches_up:
            return candidate
        # Only a narrow range of rates works. Risk the best trial only if it halved the loss.
        start = self.found.start_loss
        is_worth_it = self.trials[best].train_loss < start - abs(start) / 2
        return self.trials[best] if is_worth_it or not next_fails else None

    @property
    def _safe_powers(self) -> list[int]:
        sound = [power for power, trial in self.trials.items() if self._is_sound(trial)]
        return [power for power in sound if power + 1 in sound]

    @property
    def _eligible(self) -> list[int]:
        learnt = [power for power, trial in self.trials.items() if self.found.has_learnt(trial)]
        # Once the data is memorised, a higher rate only makes the model surer, until it diverges.
        memorised = MEMORISED * self.found.start_loss
        top = min(
            (r for r in learnt if 0 <= self.trials[r].train_loss < memorised), default=math.inf
        )
        return sorted(power for power in learnt if power <= top and not self._has_stalled(power))

    def _has_stalled(self, power: int) -> bool:
        """Return whether a trial is stuck on a plateau that a higher rate gets past."""
        own = self.trials[power].train_loss
        beside = [t.train_loss for other, t in self.trials.items() if abs(other - power) == 1]
        above = [t.train_loss for other, t in self.trials.items() if other > power]
        is_level = any(abs(own - loss) < LEVEL * abs(own) for loss in beside)
        return is_level and any(own - loss > LEARNT * abs(own) for loss in above)

    @property
    def _least_loss(self) -> float:
        return min(self.trials[power].held_out_loss for power in self._eligible)

    @property
    def _tie(self) -> float:
        """Return how far above the lowest a held-out loss may be, and still tie with it."""
        return TIE * min(self.lengths, MAX_LENGTHS) * abs(self.found.start_loss - self._least_loss)

    def _best(self) -> int | None:
        """Return the lowest power of the eligible trials that tie with the lowest held-out loss."""
        losses = {power: self.trials[power].held_out_loss for power in self._eligible}
        return min((p for p in losses if losses[p] <= self._least_loss + self._tie), default=None)

    def _next(self) -> int | None:
        """Return the next power to try, or None once the best has a worse trial on both sides."""
        highest, eligible = max(self.trials), self._eligible
        # Trials that all stall on a plateau look alike, and a higher rate may get past it.
        if (
            len(self.trials) < MIN_CLIMBING_TRIALS
            and eligible
            and self._is_sound(self.trials[highest])
        ):
            return highest + 1
        results = dict.fromkeys(self.trials, Result(math.inf))
        if eligible:
            results |= {power: Result(self.trials[power].held_out_loss) for power in eligible}
        else:  # all that shows is which of them made the loss grow
            for power, trial in self.trials.items():
                if not _has_grown(trial.train_loss, self.found.start_loss, GROWN):
                    results[power] = Result(0.0, has_learnt=False)
        wanted = walk(results, 0, tie=self._tie if eligible else 0.0).wanted
        # Higher rates come first. Too low a rate and a dead network look alike, so then alternate.
        return max(wanted, key=lambda power: (0 if eligible else -abs(power), power), default=None)

    def _is_sound(self, trial: Trial) -> bool:
        """Return whether a trial learnt, and cut the held-out loss at least half as far as any."""
        halfway = self._least_loss + abs(self.found.start_loss - self._least_loss) / 2
        return self.found.has_learnt(trial) and trial.held_out_loss <= halfway

    def _vertex(self, power: int) -> float:
        """Return the minimum of the parabola through a trial and its neighbours, within ±0.5."""
        if not {power - 1, power + 1} <= self.trials.keys():
            return power
        below, at, above = (self.trials[power + step].held_out_loss for step in (-1, 0, 1))
        bend = below - 2 * at + above
        if not 0 < bend < math.inf:
            return power
        return power + min(max((below - above) / (2 * bend), -0.5), 0.5)


def _probe(network: FreshNetwork, ramp: Sequence[float], weight_decay: float) -> list[float]:
    """Run SGD at a rate that rises every step, and return its losses until they blow up."""
    sgd = torch.optim.SGD(network.weights, momentum=PROBE_MOMENTUM, weight_decay=weight_decay)
    losses: list[float] = []
    for rate, loss in zip(ramp, network.losses(sgd), strict=False):
        losses.append(loss)
        if not math.isfinite(loss) or _has_grown(
            statistics.median(losses[-STOP_WINDOW:]), losses[0], STOP_FACTOR
        ):
            break
        sgd.param_groups[0]["lr"] = rate
        sgd.step()
    return losses


def _trial(
    network: FreshNetwork,
    max_lr: float,
    steps: int,
    total_steps: int,
    steps_per_epoch: int,
    options: dict[str, Any],
) -> Trial:
    """Run a miniature training run: the real run's first steps, then all three phases.

    Without that opening, the faster rise of the rate can kill a network that the run would not.
    """
    min_lr = three_digits(max_lr / BOUND_RATIO)

    def bsadam(length: int) -> Bsadam:
        held_for = max(round(steps_per_epoch * length / total_steps), 1)
        schedule: dict[str, Any] = {"total_steps": length, "steps_per_epoch": held_for}
        # An optimizer writes its settings into the groups that it is given.
        weights = [dict(each) if isinstance(each, dict) else each for each in network.weights]
        return Bsadam(weights, min_lr=min_lr, max_lr=max_lr, **schedule, **options)

    opening_steps = round(OPENING * steps) if total_steps > steps else 0
    opening, rest = bsadam(total_steps), bsadam(steps - opening_steps)
    losses: list[float] = []
    for loss in itertools.islice(network.losses(opening, rest), steps):
        losses.append(loss)
        if _has_grown(loss, losses[0], BLOWN_UP):
            return Trial(min_lr, max_lr, len(losses), math.inf, math.inf)
        (opening if len(losses) <= opening_steps else rest).step()
    train, held_out = statistics.fmean(losses[-steps // 5 :]), network.held_out_loss()
    if not math.isfinite(held_out):
        train = held_out = math.inf
    return Trial(min_lr, max_lr, steps, train, held_out)


def _has_grown(loss: float, start: float, factor: float) -> bool:
    """Return whether a loss has grown by `factor` or is NaN. The loss may be negative."""
    return not loss - start <= (factor - 1) * abs(start)
