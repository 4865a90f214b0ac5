"""An optimizer on a task: what there is to tune, and the job for any of its runs."""

import math
from contextlib import closing
from dataclasses import dataclass, replace
from inspect import Parameter
from numbers import Real
from typing import Any, Self

from bsbench.compare.search import Point
from bsbench.config.schema import BsadamConfig, CgConfig, Command, Config, CustomOptimizer, Job
from bsbench.config.suite import Candidate
from bsbench.config.validate import validate
from bsbench.custom.build import check_custom
from bsbench.custom.optimizer import Signature
from bsbench.custom.targets import takes_any_keyword
from bsbench.errors import InputError
from bsbench.launch.identify import rehearse
from bsbench.progress import note
from bsbench.seeds import CPU
from bsbench.tasks import make_task
from bsbench.training.schedules import EVALUATIONS_BY_DEFAULT, Budget

VAL_FRACTION = 0.2
WARM_UP = 0.05  # of the budget
USUAL_RATE = 1e-3  # to start from, for a class that has no default
# For a user's class that lists nothing to search. Otherwise a mere copy of a baseline would lose.
USUAL_LISTS: dict[str, list] = {
    "betas": [[0.8, 0.95], [0.9, 0.95], [0.9, 0.999], [0.95, 0.999]],
    **{name: [0.5, 0.8, 0.9, 0.95, 0.98] for name in ("momentum", "beta", "beta1")},
    "weight_decay": [0.0, 1e-4, 0.01, 0.1],  # which may be decoupled, or not
}
SCORES_TEST = {"trial": False, "ladder": False, "final": "last"}


@dataclass(frozen=True)
class Terms:
    """What everybody gets on a task."""

    val_fraction: float
    budget: Budget

    @classmethod
    def of(cls, config: Config) -> Self:
        with closing(make_task(config, CPU)) as task:
            needs_split = "val" not in task.splits
        if needs_split:
            config = config.with_keys({"dataset.val_fraction": VAL_FRACTION})
        with closing(make_task(config, CPU)) as task:
            if description := task.describe()[0]:
                note(description)
            train = task.splits["train"]
            batches = train.batch_count(config.trainer.batch_size or train.size)
        return cls(config.dataset.val_fraction, Budget.of(config.trainer, batches))


class Entrant:
    """Making one checks every value that its search could try."""

    def __init__(self, candidate: Candidate, terms: Terms) -> None:
        self.candidate, self.terms = candidate, terms
        self.name: str = candidate.settings["optimizer"]["name"]
        self.settings = settings = candidate.job.config.optimizer
        self.fixed: Point = {}
        self.defaults: Point = settings.model_dump()
        self.search: dict[str, list] = getattr(settings, "search", None) or {}
        self.rate = "max_lr" if isinstance(settings, BsadamConfig) else "lr"
        if isinstance(settings, CustomOptimizer):
            self._read_signature(settings)
        self.has_rate = isinstance(settings, BsadamConfig) or bool(self.defaults.get("lr"))

        self.lists = {
            name: values
            for name, values in self.search.items()
            if not candidate.given & {f"optimizer.{name}"}
            or f"optimizer.search.{name}" in candidate.given
        }
        if self.rate in self.lists:
            raise InputError(f"{self.name}: remove {self.rate} from its search. It needs no list.")
        self.start = {name: self.defaults.get(name) for name in [self.rate] * self.has_rate}
        self.start |= {name: self.defaults.get(name) for name in self.lists}
        others = [{name: value} for name, values in self.lists.items() for value in values]
        for other in [{}, *others]:
            check_custom(self.job("trial", self.start | other).config)

    @property
    def needs_range_test(self) -> bool:
        return self.has_rate and self.start[self.rate] is None

    def range_test(self) -> Job:
        return self.job("trial", self.start, command="lr-range-test")

    def job(
        self,
        purpose: str,
        point: Point,
        seed: int | None = None,
        share: float = 1,
        command: Command = "train",
    ) -> Job:
        """On that share of the budget, with a whole schedule."""
        base, budget = self.candidate.settings, self.terms.budget
        steps = max(round(share * budget.steps), 1)
        # A value that is the class's own is left to it, as a plain run would leave it.
        changed = {k: v for k, v in point.items() if k == self.rate or v != self.start[k]}
        optimizer = base["optimizer"] | self.fixed | changed
        trainer = base["trainer"] | {"score_test": SCORES_TEST[purpose]}
        trainer |= {"steps": steps} if share != 1 else {}
        scheduler = base["scheduler"] | self._warm_up(steps)
        if isinstance(self.settings, BsadamConfig) and self.settings.max_lr and point["max_lr"]:
            ratio = (self.settings.min_lr or 0) / self.settings.max_lr
            optimizer["min_lr"] = float(f"{point['max_lr'] * ratio:.3g}")
        if isinstance(self.settings, CgConfig):  # as many examples' gradients as the others get
            passes = self.settings.max_passes or budget.steps / budget.steps_per_epoch
            steps = optimizer["max_passes"] = trainer["steps"] = math.ceil(share * passes)
            trainer["eval_every"] = math.ceil(steps / EVALUATIONS_BY_DEFAULT)
        else:
            given = self.candidate.job.config.trainer.eval_every
            trainer["eval_every"] = given or math.ceil(steps / EVALUATIONS_BY_DEFAULT)
        if purpose != "final":
            trainer["eval_every"] = steps

        changes = {"optimizer": optimizer, "trainer": trainer, "scheduler": scheduler}
        changes["dataset"] = base["dataset"] | {"val_fraction": self.terms.val_fraction}
        config = validate(base | changes | ({} if seed is None else {"seed": seed}), command)
        purpose = purpose if command == "train" else "range test"
        return replace(self.candidate.job, command=command, config=config, purpose=purpose)

    def _warm_up(self, steps: int) -> dict[str, Any]:
        scheduler, budget = self.candidate.settings["scheduler"], self.terms.budget
        share = WARM_UP
        if self.candidate.given & {"scheduler.warmup_steps", "scheduler.warmup_epochs"}:
            given = scheduler["warmup_steps"] or scheduler["warmup_epochs"] * budget.steps_per_epoch
            share = given / budget.steps
        return {"warmup_steps": round(share * steps), "warmup_epochs": 0.0}

    def _read_signature(self, settings: CustomOptimizer) -> None:
        signature = Signature(settings)
        accepted = signature.accepted
        own = {k: p.default for k, p in accepted.items() if p.default is not Parameter.empty}
        own = {k: list(v) if isinstance(v, tuple) else v for k, v in own.items()}
        self.defaults = own | {k: v for k, v in self.defaults.items() if v is not None}
        if self.candidate.follows_recipe and (
            own.get("weight_decay") or "weight_decay" not in accepted
        ):
            # A class's own decay is the better start: the recipe's may be of the other kind.
            self.fixed["weight_decay"] = self.defaults["weight_decay"] = own.get("weight_decay")
        if settings.search is None:
            self.search = {
                name: values
                for name, values in USUAL_LISTS.items()
                if name in accepted
                and name not in settings.arguments
                and _is_usual(name, self.defaults.get(name))
            }
        if "lr" in accepted and "lr" not in self.defaults:
            self.defaults["lr"] = USUAL_RATE
        elif not isinstance(self.defaults.get("lr"), Real):
            config = self.candidate.job.config
            config = config.replace(optimizer=settings.replace(**self.fixed))
            can_be_set = "lr" in accepted or takes_any_keyword(signature.target)
            self.defaults["lr"] = rehearse(config).rate if can_be_set else None


def _is_usual(name: str, default: Any) -> bool:
    """Whether it means what its name usually does. A momentum that is off stays off."""
    if name == "betas":
        return isinstance(default, list) and [type(beta) for beta in default] == [float, float]
    return isinstance(default, int | float) and (name == "weight_decay" or 0.5 <= default < 1)
