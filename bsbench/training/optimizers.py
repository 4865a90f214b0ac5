"""Building a first-order optimizer: one of ours, or the user's with what it asks for."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, optim

from bsbench.config.schema import BsadamConfig, Config, CustomOptimizer, FirstOrder, MuonConfig
from bsbench.custom.optimizer import OptimizerCall
from bsbench.errors import InputError
from bsbench.optim import Bsadam
from bsbench.optim.matrix_split import MatrixSplit
from bsbench.training.parameters import Parameters, decay_groups
from bsbench.training.schedules import Budget

# Per baseline: torch's class, and the devices on which it has a fused kernel.
BASELINES: dict[str, tuple[Callable[..., optim.Optimizer], tuple[str, ...]]] = {
    "sgd": (optim.SGD, ("cpu", "cuda")),
    "sgdm": (optim.SGD, ("cpu", "cuda")),
    "nesterov": (partial(optim.SGD, nesterov=True), ("cpu", "cuda")),
    "adagrad": (optim.Adagrad, ("cpu",)),
    "rmsprop": (optim.RMSprop, ()),
    "adam": (optim.Adam, ("cpu", "cuda")),
    "amsgrad": (partial(optim.Adam, amsgrad=True), ("cpu", "cuda")),
    "adamw": (optim.AdamW, ("cpu", "cuda")),
}


def build_optimizer(config: Config, parameters: Parameters, budget: Budget) -> optim.Optimizer:
    settings = config.optimizer
    if isinstance(settings, CustomOptimizer):
        return _users(settings, parameters, budget)
    assert isinstance(settings, FirstOrder)
    if isinstance(settings, MuonConfig):
        options = settings.model_dump(include={"lr", "momentum", "weight_decay"})
        muon = partial(optim.Muon, **options, adjust_lr_fn="match_rms_adamw")
        return _split(muon, parameters, settings, betas=tuple(settings.betas), eps=settings.eps)
    return elementwise_optimizer(settings, parameters.weights, budget)


def elementwise_optimizer(
    settings: FirstOrder, weights: list[Tensor], budget: Budget
) -> optim.Optimizer:
    groups = decay_groups(weights, settings)
    if isinstance(settings, BsadamConfig):
        return Bsadam(groups, **settings.arguments, **budget.cycle)
    build, fused_on = BASELINES[settings.name]  # type: ignore[attr-defined]
    fused = {"fused": True} if weights[0].device.type in fused_on else {}
    return build(groups, **settings.arguments, **fused)


def _split(
    for_matrices: Callable, parameters: Parameters, settings: Any, **adamw: Any
) -> optim.Optimizer:
    """AdamW takes all but the hidden matrices, at the same rate and decay."""
    hidden, rest = parameters.hidden_and_rest()

    def for_rest(first: optim.Optimizer) -> optim.Optimizer | None:
        if not rest:
            return None
        shared = {key: first.param_groups[0].get(key, 0.0) for key in ("lr", "weight_decay")}
        fused = rest[0].device.type in BASELINES["adamw"][1] or None
        return optim.AdamW(decay_groups(rest, settings), **shared, **adamw, fused=fused)

    return MatrixSplit(hidden, for_matrices, for_rest)


def _users(settings: CustomOptimizer, parameters: Parameters, budget: Budget) -> optim.Optimizer:
    """The first way of giving it the weights that it does not refuse."""
    call = OptimizerCall(settings)
    build = partial(call.build, parameters.model, budget.steps)

    def ways() -> Iterator[Callable[[], optim.Optimizer]]:
        if not settings.matrices_only:
            if not call.wants_names:
                yield lambda: build(decay_groups(parameters.weights, settings))
            yield lambda: build(decay_groups(parameters.named, settings))
        if call.wants_weights:
            yield lambda: _split(build, parameters, settings)
            # Many implementations of Muon want its matrices marked so.
            yield lambda: _split(
                lambda w: build([{"params": w, "use_muon": True}]), parameters, settings
            )

    refusals: list[Exception] = []
    for way in ways():
        try:
            return _with_names(way(), parameters)
        except (
            ValueError,
            TypeError,
            LookupError,
            AssertionError,
            RuntimeError,
            InputError,
        ) as error:
            refusals.append(error)
    raise refusals[0]


def _with_names(optimizer: optim.Optimizer, parameters: Parameters) -> optim.Optimizer:
    """Where torch keeps them. Given as pairs from the start, they would break plainer classes."""
    names = {id(weight): name for name, weight in parameters.named}
    if isinstance(optimizer, MatrixSplit):
        names |= {id(matrix): names[id(weight)] for weight, matrix in optimizer.pairs}
    for group in optimizer.param_groups:
        if all(id(weight) in names for weight in group["params"]):
            group.setdefault("param_names", [names[id(weight)] for weight in group["params"]])
    return optimizer
