"""The accounts of a block of networks: their scores, their costs and how each one ended."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from bsbench.data.folds import Fold
from bsbench.optim.line_search import Floats, Rows
from bsbench.runs.folder import Row
from bsbench.study.block import Block
from bsbench.study.curve import Curve


class Results(NamedTuple):
    """Of some of a study's networks."""

    networks: list[Row]  # the rows of simulations.csv
    curve: Curve
    models: list[dict[str, Tensor]]  # the first simulation's state dicts, a fold each
    optimizer_bytes: int  # per network


def network_row(
    fold: Fold, status: str, iterations: int, scores: Mapping[str, float], seconds: float
) -> Row:
    """A network that diverged has no scores."""
    row = {
        "simulation": fold.simulation,
        "fold": fold.number,
        "status": status,
        "iterations": iterations,
        "evaluations": round(scores.get("gradient_passes", 0)),
        "restarts": round(scores.get("restarts", 0)),
        "cpu_seconds": seconds,
    }
    if status == "diverged":
        return row
    is_score = ("train_", "val_", "test_")
    kept = {k: v for k, v in scores.items() if k.startswith(is_score) and k != "train_loss"}
    return row | {"train_error": scores["train_loss"]} | kept


class Ledger:
    def __init__(self, block: Block, weights: Tensor) -> None:
        self.block, columns, count = block, block.columns, len(weights)
        self.columns = [*columns, "grad_norm", "gradient_passes", "restarts"]
        self.table = np.zeros((count, len(self.columns)))
        self.scores = self.table[:, : len(columns)]  # like the next three, a view of the table
        self.gradient_norms, self.evaluations, self.restarts = self.table[:, -3:].T
        self.iterations, self.seconds = np.zeros(count, int), np.zeros(count)
        self.statuses = np.full(count, "running", object)
        self.final_weights = weights.numpy().copy()
        self.epochs: list[Row] = []
        self.clock, self.seconds_logged = time.thread_time(), 0.0
        self.optimizer_bytes = 0

    def charge(self, networks: Rows, evaluations: NDArray) -> None:
        """Count evaluations, and share the time since the last call among them."""
        now = time.thread_time()
        self.seconds[networks] += (now - self.clock) * evaluations / evaluations.sum()
        self.evaluations[networks] += evaluations
        self.clock = now

    def log_epoch(self, training: int, step_means: Row) -> None:
        epoch, seconds = len(self.epochs) + 1, self.seconds.sum() - self.seconds_logged
        self.epochs.append(
            {"epoch": epoch * training, "step": epoch * training}
            | dict(zip(self.columns, self.table.sum(0), strict=True))
            | {"seconds": seconds, "optimizer_seconds": max(seconds - self.block.seconds, 0)}
            | {"training": training}
            | {name: mean * training for name, mean in step_means.items()}
        )
        self.block.seconds = 0.0
        self.seconds_logged += seconds
        self.clock = time.thread_time()  # logging is not training

    def retire(self, networks: Rows, weights: Tensor, endings: Mapping[str, NDArray]) -> Rows:
        """End each network with the first status that holds. Returns the places of the others."""
        ended = np.logical_or.reduce(list(endings.values()))
        if ended.any():
            for status, holds in reversed(list(endings.items())):
                self.statuses[networks[holds]] = status
            self.final_weights[networks[ended]] = weights.numpy()[ended]
        return np.flatnonzero(~ended)

    def errors(self, networks: Rows) -> Floats:
        return self.scores[networks, 0]

    def rows(self, folds: Sequence[Fold]) -> list[Row]:
        """Of the networks that have ended, which after a divergence are not all."""
        scores = [dict(zip(self.columns, row, strict=True)) for row in self.table.tolist()]
        iterations, seconds = self.iterations.tolist(), self.seconds.tolist()
        rows = map(network_row, folds, self.statuses, iterations, scores, seconds)
        return [row for row in rows if row["status"] != "running"]
