"""Training a block of networks as the rows of one weight matrix, dropping rows as they end."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bsbench.config.schema import CgConfig, Config, Custom, Mlp, UciData
from bsbench.data.sources import Source
from bsbench.models.mlp import mlp
from bsbench.optim.descent import STATIONARY_NORM, Method, begin, iterate, on_host
from bsbench.optim.line_search import Floats, Rows
from bsbench.study.block import Block
from bsbench.study.curve import Curve
from bsbench.study.ledger import Ledger, Trained
from bsbench.study.starts import members, nguyen_widrow
from bsbench.training.optimizers import build_optimizer, build_scheduler
from bsbench.training.rate_statistics import rate_statistics

RATE_SAMPLE_SIZE = 2000  # epochs are short here, and there are thousands of them


def can_train_together(config: Config) -> bool:
    """It takes the paper's networks, and an optimizer that keeps the rows independent."""
    return (
        isinstance(config.dataset, UciData)
        and isinstance(config.model, Mlp)
        and config.model.activation == "logistic"
        and not isinstance(config.optimizer, Custom)
        and config.trainer.clip_norm is None
        and (config.trainer.batch_size is None or isinstance(config.optimizer, CgConfig))
    )


def train_together(
    config: Config, source: Source, numbers: range, on_epoch: Callable[[], None] = lambda: None
) -> Trained:
    assert isinstance(config.model, Mlp)
    team = list(members(config, source.arrays["labels"], numbers))
    block = Block(source, [member.rows for member in team], config.model.hidden)
    train = _conjugate_gradient if isinstance(config.optimizer, CgConfig) else _first_order
    with torch.inference_mode():
        weights = torch.from_numpy(nguyen_widrow(block.widths, [m.seed for m in team]))
        ledger = Ledger(block.columns, weights)
        train(config, block, weights, ledger, on_epoch)

    kept = sum(member.simulation == 0 for member in team)
    models = [_state_dict(block.widths, row) for row in ledger.final_weights[:kept]]
    return Trained(ledger.rows(team), Curve.from_sums(len(team), ledger.epochs), models)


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
    for epoch in range(1, config.trainer.epochs + 1):
        descent, search, restarted = iterate(objective, descent, method)
        moved, norms = np.isfinite(search.steps), descent.gradient_norms()
        ledger.scores[networks[moved]] = latest[networks[moved]]
        ledger.gradient_norms[networks] = norms
        ledger.iterations[networks] += moved
        ledger.restarts[networks] += restarted & moved
        ledger.charge(networks, search.evaluations)
        ledger.log_epoch(len(networks), {"lr": search.steps[moved].sum() / len(networks)})
        endings = {
            "goal_met": _goal_met(config, ledger.errors(networks)),
            "stationary": norms <= STATIONARY_NORM,
            "line_search_failed": ~moved,
            "max_iterations": np.full(len(networks), epoch == config.trainer.epochs),
        }
        staying = ledger.retire(networks, descent.weights, endings)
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
    optimizer = build_optimizer(config, [weights], steps_per_epoch=1)
    scheduler = build_scheduler(config, optimizer, steps_per_epoch=1)
    _, gradients = block.evaluate(networks, weights)
    ledger.charge(networks, np.ones(len(networks)))
    for epoch in range(1, config.trainer.epochs + 1):
        lr = optimizer.param_groups[0]["lr"]
        ledger.gradient_norms[networks] = on_host(torch.linalg.vector_norm(gradients, dim=1))
        weights.grad = gradients
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
        ledger.scores[networks], gradients = block.evaluate(networks, weights)
        ledger.iterations[networks] += 1
        ledger.charge(networks, np.ones(len(networks)))
        ledger.log_epoch(len(networks), {"lr": lr} | rate_statistics(optimizer, RATE_SAMPLE_SIZE))
        endings = {
            "diverged": ~np.isfinite(ledger.errors(networks)),
            "goal_met": _goal_met(config, ledger.errors(networks)),
            "max_iterations": np.full(len(networks), epoch == config.trainer.epochs),
        }
        staying = ledger.retire(networks, weights, endings)
        if not len(staying) or endings["diverged"].any():
            return
        if len(staying) < len(networks):
            networks, gradients = networks[staying], gradients[staying]
            _keep_rows(optimizer, weights, staying)
        on_epoch()


def _goal_met(config: Config, errors: Floats) -> NDArray:
    return errors <= (config.trainer.error_goal or -np.inf)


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
