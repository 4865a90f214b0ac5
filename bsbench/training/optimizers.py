"""All that bsbench knows of an optimizer is in its `OptimizerSpec`. These are the built-in ones."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from torch import Tensor, optim

from bsbench.config.schema import Config, Job
from bsbench.optim import Bsadam, ConjugateGradient
from bsbench.optim.combined import MatrixSplit
from bsbench.report.proper_names import proper
from bsbench.training.parameters import Parameters, decay_groups
from bsbench.training.rehearsal import Rehearsal, rehearse
from bsbench.training.schedules import Budget

# Each has torch's class, and the devices on which that has a fused kernel.
TORCH_CLASSES: dict[str, tuple[Callable[..., optim.Optimizer], tuple[str, ...]]] = {
    "sgd": (optim.SGD, ("cpu", "cuda")),
    "sgdm": (optim.SGD, ("cpu", "cuda")),
    "nesterov": (partial(optim.SGD, nesterov=True), ("cpu", "cuda")),
    "adagrad": (optim.Adagrad, ("cpu",)),
    "rmsprop": (optim.RMSprop, ()),
    "adam": (optim.Adam, ("cpu", "cuda")),
    "amsgrad": (partial(optim.Adam, amsgrad=True), ("cpu", "cuda")),
    "adamw": (optim.AdamW, ("cpu", "cuda")),
}
PAPERS_MAX_LR = 0.5

type Point = dict[str, Any]  # some of an optimizer's settings, by name


class OptimizerSpec:
    """How an optimizer is built, tuned, scheduled, charged and described.

    This class serves torch's own optimizers. The others change what is different for them.
    """

    is_full_batch = False  # whether a step takes the gradient of the whole training set
    may_use_bfloat16 = False

    def __init__(self, config: Config) -> None:
        self.config = config
        self.settings: Any = config.optimizer
        self.name: str = self.settings.name

    @cached_property
    def rate(self) -> str | None:
        """Return the name of the setting that is its learning rate, if it has one."""
        return "lr" if self.defaults.get("lr") else None

    @cached_property
    def defaults(self) -> Point:
        """Return its settings as they are before any tuning."""
        return self.settings.model_dump()

    @property
    def usual_rate(self) -> float:
        """Return where the first walk along the ladder of rates starts."""
        return self.defaults["lr"]

    @cached_property
    def arguments(self) -> Point:
        """Return the settings that could be tuned, with their defaults."""
        return {key: value for key, value in self.defaults.items() if key != "search"}

    @property
    def description(self) -> str:
        """Return a sentence for a paper's methods, if a comparison treats it unlike the others."""
        return ""

    @property
    def hides_its_rate(self) -> bool:
        """Return whether it may have a learning rate that was not found, and so is not tuned."""
        return False

    def settings_at(self, point: Point, epochs: float) -> Point:
        """Return the settings for a point of the search, on a budget of so many epochs."""
        return point

    @property
    def rehearsal(self) -> Rehearsal:
        return rehearse(self.config, self.build)

    def settled(self, job: Job) -> Job:
        """Return a job with the schedule and the weight decay that this optimizer takes."""
        return job

    def build(self, parameters: Parameters, budget: Budget) -> optim.Optimizer:
        return self.build_on(parameters.weights, budget)

    def build_on(self, weights: list[Tensor], budget: Budget) -> optim.Optimizer:
        """Build it on bare weights, which suits one that treats every element alike."""
        build, fused_on = TORCH_CLASSES[self.name]
        fused = {"fused": True} if weights[0].device.type in fused_on else {}
        return build(decay_groups(weights, self.settings), **self.settings.arguments, **fused)

    def _with_adamw(
        self, for_matrices: Callable, parameters: Parameters, **adamw: Any
    ) -> optim.Optimizer:
        """Give all but the hidden matrices to AdamW, at the same rate and decay."""
        hidden, rest = parameters.hidden_and_rest()

        def for_rest(first: optim.Optimizer) -> optim.Optimizer | None:
            if not rest:
                return None
            shared = {key: first.param_groups[0].get(key, 0.0) for key in ("lr", "weight_decay")}
            fused = rest[0].device.type in TORCH_CLASSES["adamw"][1] or None
            return optim.AdamW(decay_groups(rest, self.settings), **shared, **adamw, fused=fused)

        return MatrixSplit(hidden, for_matrices, for_rest)


class MuonSpec(OptimizerSpec):
    may_use_bfloat16 = True

    def build(self, parameters: Parameters, budget: Budget) -> optim.Optimizer:
        settings = self.settings
        options = settings.model_dump(include={"lr", "momentum", "weight_decay"})
        muon = partial(optim.Muon, **options, adjust_lr_fn="match_rms_adamw")
        return self._with_adamw(muon, parameters, betas=tuple(settings.betas), eps=settings.eps)


class BsadamSpec(OptimizerSpec):
    rate = "max_lr"

    @property
    def description(self) -> str:
        return "The bounds of Bsadam take the place of a schedule, and its rate is max_lr."

    @property
    def usual_rate(self) -> float:
        return self.settings.max_lr or PAPERS_MAX_LR

    @cached_property
    def arguments(self) -> Point:
        return self.settings.model_dump(exclude={"min_lr", "search"})  # which follows max_lr

    def settings_at(self, point: Point, epochs: float) -> Point:
        if not (self.settings.max_lr and "max_lr" in point):
            return point
        ratio = self.settings.min_lr / self.settings.max_lr
        return point | {"min_lr": float(f"{point['max_lr'] * ratio:.3g}")}

    def build_on(self, weights: list[Tensor], budget: Budget) -> optim.Optimizer:
        groups = decay_groups(weights, self.settings)
        return Bsadam(groups, **self.settings.arguments, **budget.cycle)


class ConjugateGradientSpec(OptimizerSpec):
    is_full_batch = True
    arguments: Point = {}  # noqa: RUF012 (the constants of its line search are not for tuning)

    @property
    def description(self) -> str:
        return (
            f"{proper(self.name)} had nothing to tune. It ran on the whole training set, without "
            "augmentation or clipping, with its budget counted in the gradients of examples."
        )

    def settings_at(self, point: Point, epochs: float) -> Point:
        return point | {"max_passes": math.ceil(epochs)}

    def build(self, parameters: Parameters, budget: Budget) -> optim.Optimizer:
        settings = self.settings
        options = settings.name, settings.c1, settings.c2, settings.descent_weight
        return ConjugateGradient(parameters.weights, *options)
