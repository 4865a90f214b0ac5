"""Training a block of networks as the rows of one weight matrix, dropping rows as they end."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from bsbench.config.schema import CgConfig, Config, Custom, FirstOrder, Mlp, MuonConfig, UciData
from bsbench.data.folds import study_folds
from bsbench.data.sources import Source
from bsbench.models.mlp import mlp, nguyen_widrow
from bsbench.optim import Bsadam
from bsbench.optim.descent import STATIONARY_NORM, Method, begin, iterate, on_host
from bsbench.optim.line_search import Floats, Rows
from bsbench.study.block import Block
from bsbench.study.curve import Curve
from bsbench.study.ledger import Ledger, Results
from bsbench.training.loop import diagnostics, endings, state_bytes
from bsbench.training.optimizers import elementwise_optimizer
from bsbench.training.schedules import Budget, build_scheduler

RATE_SAMPLE_SIZE = 2000  # epochs are short here, and there are thousands of them


def can_train_in_blocks(config: Config) -> bool:
    """It takes the paper's networks, and an optimizer that keeps the rows independent."""
    trainer = config.trainer
    return (
        isinstance(config.dataset, UciData)
        and isinstance(config.model, Mlp)
        and config.model.activation == "logistic"
        and not isinstance(config.optimizer, Custom | MuonConfig)
        and getattr(config.optimizer, "decay_on", "all") == "all"
        and not (trainer.clip_norm or trainer.steps or trainer.eval_every)
        and trainer.score_test is True
        and not getattr(config.optimizer, "max_passes", None)
        and (trainer.batch_size is None or isinstance(config.optimizer, CgConfig))
    )


def train_block(
    config: Config, source: Source, numbers: range, on_epoch: Callable[[], None] = lambda: None
) -> Results:
    assert isinstance(config.model, Mlp)
    folds = list(study_folds(config, source.arrays["labels"], numbers))
    block = Block(source, folds, config.model.hidden)
    train = _conjugate_gradient if isinstance(config.optimizer, CgConfig) else _first_order
    with torch.inference_mode():
        weights = torch.from_numpy(nguyen_widrow(block.widths, [fold.seed for fold in folds]))
        ledger = Ledger(block, weights)
        train(config, block, weights, ledger, on_epoch)

    kept = sum(fold.simulation == 0 for fold in folds)
    models = [_state_dict(block.widths, row) for row in ledger.final_weights[:kept]]
    curve = Curve.from_sums(len(folds), ledger.epochs)
    return Results(ledger.rows(folds), curve, models, ledger.optimizer_bytes)


def _conjugate_gradient(
    config: Config, block: Block, weights: Tensor, ledger: Ledger, on_epoch: Callable[[], None]
) -> None:
    settings = config.optimizer
    assert isinstance(settings, CgConfig)
    method = Method(settings.name, settings.c1, settings.c2, settings.descent_weight)
    networks, latest = np.arange(len(weights)), ledger.scores.copy()

    def objective(rows: Rows, weights: Tensor) -> tuple[Floats, Tensor]:
        scores, gradients = block.evaluate(networks[rows], weights)
        latest[networks[rows]] = scores
        if decay := settings.weight_decay:
            penalties = decay / 2 * on_host(weights.square().sum(1))
            return scores[:, 0] + penalties, gradients.add_(weights, alpha=decay)
        return scores[:, 0], gradients

    descent = begin(weights, *objective(networks, weights))
    ledger.charge(networks, np.ones(len(networks)))
    ledger.scores[:] = latest
    start_errors = ledger.errors(networks)
    ledger.optimizer_bytes = sum(field[0].nbytes for field in descent if isinstance(field, Tensor))
    for epoch in itertools.count(1):
        descent, search, restarted = iterate(objective, descent, method)
        moved, norms = np.isfinite(search.steps), descent.gradient_norms()
        ledger.scores[networks[moved]] = latest[networks[moved]]
        ledger.gradient_norms[networks] = norms
        ledger.iterations[networks] += moved
        ledger.restarts[networks] += restarted & moved
        ledger.charge(networks, search.evaluations)
        ledger.log_epoch(len(networks), {"lr": search.steps[moved].sum() / len(networks)})
        of_method = {"stationary": norms <= STATIONARY_NORM, "line_search_failed": ~moved}
        ended = _endings(config, ledger, networks, start_errors, of_method, epoch)
        staying = ledger.retire(networks, descent.weights, ended)
        if not len(staying):
            return
        if len(staying) < len(networks):
            networks, descent = networks[staying], descent.select(staying)
        on_epoch()


def _first_order(
    config: Config, block: Block, weights: Tensor, ledger: Ledger, on_epoch: Callable[[], None]
) -> None:
    """These optimizers work element by element, so one of them can serve all the rows."""
    networks = np.arange(len(weights))
    budget = Budget.of(config.trainer, steps_per_epoch=1)
    assert isinstance(config.optimizer, FirstOrder)
    optimizer = elementwise_optimizer(config.optimizer, [weights], budget)
    scheduler = build_scheduler(config, optimizer, budget)
    if isinstance(optimizer, Bsadam):
        optimizer.rate_sample_size = RATE_SAMPLE_SIZE
    scores, gradients = block.evaluate(networks, weights)
    ledger.charge(networks, np.ones(len(networks)))
    for epoch in itertools.count(1):
        lr = optimizer.param_groups[0]["lr"]
        ledger.gradient_norms[networks] = on_host(torch.linalg.vector_norm(gradients, dim=1))
        weights.grad = gradients
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
        ledger.scores[networks], gradients = block.evaluate(networks, weights)
        ledger.iterations[networks] += 1
        ledger.charge(networks, np.ones(len(networks)))
        if epoch == 1:
            ledger.optimizer_bytes = state_bytes(optimizer) // len(networks)
        ledger.log_epoch(len(networks), {"lr": lr} | diagnostics(optimizer, taken={}))
        ended = _endings(config, ledger, networks, scores[:, 0], {}, epoch)
        staying = ledger.retire(networks, weights, ended)
        if not len(staying) or ended["diverged"].any():
            return
        if len(staying) < len(networks):
            networks, gradients = networks[staying], gradients[staying]
            _keep_rows(optimizer, weights, staying)
        on_epoch()


def _endings(
    config: Config, ledger: Ledger, networks: Rows, starts: Floats, of_method: dict, epoch: int
) -> dict:
    errors, norms = ledger.errors(networks), ledger.gradient_norms[networks]
    is_last = epoch == config.trainer.epochs
    return endings(errors, norms, starts[networks], config.trainer.error_goal, of_method, is_last)


def _keep_rows(optimizer: torch.optim.Optimizer, weights: Tensor, rows: Rows) -> None:
    state = optimizer.state[weights]
    for name, value in state.items():
        if isinstance(value, Tensor) and value.shape == weights.shape:
            state[name] = value[rows]
    weights.grad, weights.data = None, weights[rows]


def _state_dict(widths: list[int], weights: Floats) -> dict[str, Tensor]:
    model = mlp(widths[0], widths[-1], widths[1:-1], "logistic").double()
    torch.nn.utils.vector_to_parameters(torch.tensor(weights), model.parameters())
    return dict(model.state_dict())
