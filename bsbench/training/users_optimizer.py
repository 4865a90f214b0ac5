"""The `OptimizerSpec` of a user's class or function, which is found out by inspecting it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from inspect import Parameter
from numbers import Real

from torch import optim

from bsbench.config.schema import Job, PlainSchedule
from bsbench.custom.optimizer import OptimizerCall, Signature
from bsbench.custom.targets import takes_any_keyword
from bsbench.errors import InputError
from bsbench.optim.matrix_split import MatrixSplit
from bsbench.training.optimizers import OptimizerSpec, Point
from bsbench.training.parameters import Parameters, decay_groups
from bsbench.training.rehearsal import Rehearsal, rehearse
from bsbench.training.schedules import Budget, is_schedule_free

USUAL_RATE = 1e-3  # to start from, for a class that has no default
REFUSALS = (ValueError, TypeError, LookupError, AssertionError, RuntimeError, InputError)


class UsersSpec(OptimizerSpec):
    may_use_bfloat16 = True

    @cached_property
    def signature(self) -> Signature:
        return Signature(self.settings)

    @cached_property
    def own_defaults(self) -> Point:
        given = {name: each.default for name, each in self.signature.accepted.items()}
        given = {name: value for name, value in given.items() if value is not Parameter.empty}
        return {name: list(v) if isinstance(v, tuple) else v for name, v in given.items()}

    @cached_property
    def defaults(self) -> Point:
        given = self.own_defaults | self.settings.model_dump(exclude_none=True)
        takes_rate = "lr" in self.signature.accepted
        if takes_rate and "lr" not in given:
            given["lr"] = USUAL_RATE
        elif not isinstance(given.get("lr"), Real):
            can_be_set = takes_rate or takes_any_keyword(self.signature.target)
            given["lr"] = self.rehearsal.rate if can_be_set else None
        return given

    @cached_property
    def arguments(self) -> Point:
        """Return what its class takes, without the arguments that the user has given it."""
        free = [name for name in self.signature.accepted if name not in self.settings.arguments]
        return {name: self.defaults.get(name) for name in free}

    @property
    def hides_its_rate(self) -> bool:
        return not self.rate and bool(self.rehearsal.rate)

    @property
    def rehearsal(self) -> Rehearsal:
        return rehearse(self.config, self.build)

    def with_schedule(self, job: Job, by_class: bool = False) -> Job:
        """Drop the default decay, which would spoil an optimizer that has its own or needs none.

        `by_class` goes by the optimizer's class alone, and so needs no data.
        """
        schedule, has_own = job.config.scheduler, self.settings.own_schedule
        if not schedule or (job.names_scheduler and not has_own):
            return job
        call, seen = OptimizerCall(self.settings), Rehearsal() if by_class else self.rehearsal
        if has_own or call.lengths or not seen.has_rate:
            constant = PlainSchedule(name="constant", warmup_epochs=0.0)
        elif is_schedule_free(call.target) or seen.is_schedule_free:
            warm_up = schedule.model_dump(include={"warmup_epochs", "warmup_steps"})
            constant = PlainSchedule(name="constant", **warm_up)
        else:
            return job
        return replace(job, config=job.config.replace(scheduler=constant))

    def build(self, parameters: Parameters, budget: Budget) -> optim.Optimizer:
        """Build it in the first way of giving it the weights that it does not refuse."""
        refusals: list[Exception] = []
        for way in self._ways_to_build(parameters, budget):
            try:
                return _with_names(way(), parameters)
            except REFUSALS as error:
                refusals.append(error)
        raise refusals[0]

    def _ways_to_build(self, parameters: Parameters, budget: Budget) -> Iterator[Callable]:
        call = OptimizerCall(self.settings)
        build = partial(call.build, parameters.model, budget.steps)
        if not self.settings.matrices_only:
            if not call.wants_names:
                yield lambda: build(decay_groups(parameters.weights, self.settings))
            yield lambda: build(decay_groups(parameters.named, self.settings))
        if call.wants_weights:
            yield lambda: self._with_adamw(build, parameters)
            # Many implementations of Muon want its matrices marked so.
            yield lambda: self._with_adamw(
                lambda matrices: build([{"params": matrices, "use_muon": True}]), parameters
            )


def _with_names(optimizer: optim.Optimizer, parameters: Parameters) -> optim.Optimizer:
    """Put the weights' names where torch keeps them. Passing them in would break some classes."""
    names = {id(weight): name for name, weight in parameters.named}
    if isinstance(optimizer, MatrixSplit):
        names |= {id(matrix): names[id(weight)] for weight, matrix in optimizer.pairs}
    for group in optimizer.param_groups:
        if all(id(weight) in names for weight in group["params"]):
            group.setdefault("param_names", [names[id(weight)] for weight in group["params"]])
    return optimizer
