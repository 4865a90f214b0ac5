"""The `OptimizerSpec` of a user's class or function, which is found out by inspecting it."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cached_property, partial
from inspect import Parameter
from numbers import Real
from typing import Any

from torch import optim

from bsbench import progress
from bsbench.config.schema import Job, PlainSchedule
from bsbench.custom.conventions import check_extra_calls, is_named_schedule_free
from bsbench.custom.optimizer import OptimizerCall, Signature
from bsbench.errors import InputError
from bsbench.training.optimizers import OptimizerSpec, Point
from bsbench.training.param_groups import apply_settings, marked_groups, with_names
from bsbench.training.parameters import Parameters, decay_groups
from bsbench.training.rehearsal import Rehearsal, rehearse
from bsbench.training.schedules import Budget

USUAL_RATE = 1e-3  # to start from, for a class that has no default
TUNED_IN_GROUPS = ("betas", "momentum", "weight_decay")
REFUSALS = (
    *(ValueError, TypeError, LookupError, AttributeError),
    *(AssertionError, RuntimeError, InputError),
)


class UsersSpec(OptimizerSpec):
    may_use_bfloat16 = True

    @cached_property
    def signature(self) -> Signature:
        return Signature(self.settings)

    @cached_property
    def rate(self) -> str | None:
        return "lr" if self.settings.has_rate and self.defaults.get("lr") else None

    @cached_property
    def own_defaults(self) -> Point:
        """Return its signature's defaults, or its groups' if it is set up through those."""
        given = {name: each.default for name, each in self.signature.accepted.items()}
        given = {name: value for name, value in given.items() if value is not Parameter.empty}
        if self.signature.takes_groups:
            in_groups = self.rehearsal.in_groups
            given = {name: in_groups[name] for name in TUNED_IN_GROUPS if name in in_groups} | given
        return {name: list(v) if isinstance(v, tuple) else v for name, v in given.items()}

    @cached_property
    def defaults(self) -> Point:
        given = self.own_defaults | self.settings.model_dump(exclude_none=True)
        takes_rate = "lr" in self.signature.accepted
        if takes_rate and "lr" not in given:
            given["lr"] = USUAL_RATE
        elif not isinstance(given.get("lr"), Real):
            given["lr"] = self.rehearsal.rate or (USUAL_RATE if takes_rate else None)
        return given

    @cached_property
    def arguments(self) -> Point:
        """Return what its class takes and what is in doubt, without what the user has given."""
        given = {*self.settings.arguments, self.settings.run_length}
        names = [*self.signature.accepted, *self.own_defaults]
        found = {name: self.defaults.get(name) for name in names if name not in given}
        seen, settings = self.rehearsal, self.settings
        if seen.has_auxiliary and settings.auxiliary_lr_ratio is None:
            found["auxiliary_lr_ratio"] = None
        if seen.takes_schedule is None and self._takes_schedule(seen) is None:
            found["takes_schedule"] = None
        return found

    @property
    def description(self) -> str:
        return " ".join(
            f"The method {method} of {self.name} was called every {every} steps, on the gradient "
            "of the training batch."
            for method, every in (self.settings.call_every or {}).items()
            if every
        )

    @property
    def hides_its_rate(self) -> bool:
        return not self.rate and self.settings.has_rate

    @property
    def rehearsal(self) -> Rehearsal:
        rate = self.signature.accepted.get("lr")
        if self.settings.lr is None and rate and rate.default is Parameter.empty:
            return UsersSpec(self.config.with_keys({"optimizer.lr": USUAL_RATE})).rehearsal
        return rehearse(self.config, self._build_as_it_comes)

    def with_own_decay(self) -> Any:
        """Return its settings with its class's decay, as a recipe's may be of the other kind."""
        own = self.own_defaults.get("weight_decay")
        takes_decay = "weight_decay" in self.signature.accepted.keys() | self.own_defaults.keys()
        if takes_decay and not own:
            return self.settings
        return self.settings.replace(weight_decay=float(own) if isinstance(own, Real) else None)

    def settled(self, job: Job, by_class: bool = False) -> Job:
        """Drop the default decay and schedule, if it has its own or needs none.

        `by_class` goes by the optimizer's class alone, and so needs no data.
        """
        config = job.config
        if not (job.names_decay or (by_class and self.signature.takes_groups)):
            config = config.replace(optimizer=self.with_own_decay())
        schedule, settings = config.scheduler, self.settings
        is_open = (
            not job.names_scheduler or settings.own_schedule or settings.takes_schedule is False
        )
        if schedule and is_open:
            seen = Rehearsal() if by_class else UsersSpec(config).rehearsal
            if self._has_own_schedule(seen):
                config = config.replace(scheduler=PlainSchedule(name="constant", warmup_epochs=0.0))
            elif self._takes_schedule(seen) is False:
                warm_up = schedule.model_dump(include={"warmup_epochs", "warmup_steps"})
                config = config.replace(scheduler=PlainSchedule(name="constant", **warm_up))
        return replace(job, config=config)

    def _has_own_schedule(self, seen: Rehearsal) -> bool:
        return self.settings.own_schedule or bool(self.signature.lengths) or not seen.has_rate

    def _takes_schedule(self, seen: Rehearsal) -> bool | None:
        if self.settings.takes_schedule is not None:
            return self.settings.takes_schedule
        if self._has_own_schedule(seen) or is_named_schedule_free(self.signature.target):
            return False
        return seen.takes_schedule

    def build(self, parameters: Parameters, budget: Budget) -> optim.Optimizer:
        optimizer = self._build_as_it_comes(parameters, budget)
        apply_settings(optimizer, self.settings, OptimizerCall(self.settings).for_groups)
        return optimizer

    def _build_as_it_comes(self, parameters: Parameters, budget: Budget) -> optim.Optimizer:
        """Build it in the first way of giving it the weights that it does not refuse."""
        refusals: list[Exception] = []
        for way in self._ways_to_build(parameters, budget):
            try:
                # Some announce their settings, which a comparison would repeat hundreds of times.
                with redirect_stdout(io.StringIO() if progress.quiet else sys.stdout):
                    optimizer = way()
            except REFUSALS as error:
                refusals.append(error)
            else:
                check_extra_calls(optimizer, self.settings)
                return with_names(optimizer, parameters)
        raise refusals[0]

    def _ways_to_build(self, parameters: Parameters, budget: Budget) -> Iterator[Callable]:
        call, settings = OptimizerCall(self.settings), self.settings
        build = partial(call.build, parameters.model, budget.steps)
        if not settings.matrices_only:
            if not call.wants_names:
                yield lambda: build(decay_groups(parameters.weights, settings))
            yield lambda: build(decay_groups(parameters.named, settings))
            if call.wants_names:  # it makes its own groups, as Adam-mini does
                yield lambda: build(parameters.named)
            if call.takes_groups:
                yield lambda: build([{"params": parameters.weights}])
        if call.wants_weights:
            yield lambda: self._with_adamw(build, parameters)
            yield lambda: build(marked_groups(parameters, settings))
