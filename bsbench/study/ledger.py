"""The accounts of a block of networks: their scores, their costs and how each one ended."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from bsbench.optim.line_search import Floats, Rows
from bsbench.study.curve import Curve
from bsbench.study.starts import Member
from bsbench.training.loop import Row


class Trained(NamedTuple):
    networks: list[dict[str, Any]]  # the rows of simulations.csv
    curve: Curve
    models: list[dict[str, Tensor]]  # the first simulation's state dicts, a fold each


def network_row(
    member: Member, status: str, iterations: int, scores: Mapping[str, float], seconds: float
) -> dict[str, Any]:
    return {
        "simulation": member.simulation,
        "fold": member.fold,
        "status": status,
        "iterations": iterations,
        "evaluations": round(scores["gradient_passes"]),
        "restarts": round(scores.get("restarts", 0)),
        "cpu_seconds": seconds,
        "train_error": scores["train_loss"],
        **{name: value for name, value in scores.items() if name.endswith("_accuracy")},
    }


class Ledger:
    def __init__(self, columns: Sequence[str], weights: Tensor) -> None:
        count = len(weights)
        self.columns = [*columns, "grad_norm", "gradient_passes", "restarts"]
        self.table = np.zeros((count, len(self.columns)))
        self.scores = self.table[:, : len(columns)]  # like the next three, a view of the table
        self.gradient_norms, self.evaluations, self.restarts = self.table[:, -3:].T
        self.iterations, self.seconds = np.zeros(count, int), np.zeros(count)
        self.statuses = np.full(count, "running", object)
        self.final_weights = weights.numpy().copy()
        self.epochs: list[Row] = []
        self.clock, self.seconds_logged = time.thread_time(), 0.0

    def charge(self, networks: Rows, evaluations: NDArray) -> None:
        """Count evaluations, and share the time since the last call among them."""
        now = time.thread_time()
        self.seconds[networks] += (now - self.clock) * evaluations / evaluations.sum()
        self.evaluations[networks] += evaluations
        self.clock = now

    def log_epoch(self, training: int, step_means: Row) -> None:
        seconds = self.seconds.sum()
        self.epochs.append(
            dict(zip(self.columns, self.table.sum(0), strict=True))
            | {"seconds": seconds - self.seconds_logged, "training": training}
            | {name: mean * training for name, mean in step_means.items()}
        )
        self.clock, self.seconds_logged = time.thread_time(), seconds  # logging is not training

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

    def rows(self, members: Sequence[Member]) -> list[dict[str, Any]]:
        scores = [dict(zip(self.columns, row, strict=True)) for row in self.table.tolist()]
        iterations, seconds = self.iterations.tolist(), self.seconds.tolist()
        return list(map(network_row, members, self.statuses, iterations, scores, seconds))
