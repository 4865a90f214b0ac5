"""Record the scores, the costs and the final status of each network in a block."""

import time
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bsbench.data.folds import Fold
from bsbench.runs.folder import Row
from bsbench.study.block import Floats, Rows
from bsbench.study.curve import network_row
from bsbench.training.checkpoint import State

ARRAYS = ("table", "iterations", "seconds", "start_errors", "final_weights")


class BlockMetrics:
    def __init__(self, scores: list[str], weights: Tensor) -> None:
        """Start an empty record. `scores` names every split's loss, train first, then metrics."""
        self.columns, count = [*scores, "grad_norm", "gradient_passes", "restarts"], len(weights)
        self.table = np.zeros((count, len(self.columns)))
        self.errors = self.table[:, 0]  # like the next four, a view of the table
        self.gradient_norms, self.evaluations, self.restarts = self.table[:, -3:].T
        splits = [name.partition("_")[0] for name in scores[: len(scores) // 2]]
        self.scores = {split: self.table[:, n : -3 : len(splits)] for n, split in enumerate(splits)}
        self.iterations, self.seconds = np.zeros(count, int), np.zeros(count)
        self.start_errors, self.final_weights = np.zeros(count), weights.numpy().copy()
        self.statuses, self.has_diverged = np.full(count, "running", object), False
        self.epoch_columns: list[str] = []
        self.epochs: list[list[float]] = []  # sums over the networks
        self.seconds_logged, self.optimizer_bytes = 0.0, 0
        self.start_clock()

    def start_clock(self) -> None:
        """Restart the clock, so that scoring, logging and saving do not count as training."""
        self.clock = time.thread_time()

    def add_evaluations(self, networks: Rows, evaluations: NDArray | int) -> None:
        """Count evaluations, and share the elapsed time among the networks in proportion."""
        now, total = time.thread_time(), np.full(len(networks), evaluations).sum()
        self.seconds[networks] += (now - self.clock) / total * evaluations
        self.evaluations[networks] += evaluations
        self.clock = now

    def set_scores(self, split: str, networks: Rows, scores: Floats) -> None:
        self.scores[split][networks] = scores

    def log_epoch(self, training: int, step_means: Row, gradient_seconds: float) -> None:
        seconds = float(self.seconds.sum()) - self.seconds_logged
        self.seconds_logged += seconds
        means = {"epoch": len(self.epochs) + 1} | step_means
        row: Row = {name: training * means.pop(name) for name in ("epoch", "step")}
        row |= zip(self.columns, self.table.sum(0).tolist(), strict=True)
        row |= {"seconds": seconds, "optimizer_seconds": max(seconds - gradient_seconds, 0)}
        row |= {"training": training} | {name: training * mean for name, mean in means.items()}
        self.epoch_columns = list(row)
        self.epochs.append(list(row.values()))

    def stop_networks(
        self, networks: Rows, weights: Tensor, endings: Mapping[str, NDArray]
    ) -> Rows:
        """Stop each network with the first status that holds. Return the positions of the rest."""
        ended = np.logical_or.reduce(list(endings.values()))
        if ended.any():
            for status, holds in reversed(list(endings.items())):
                self.statuses[networks[holds]] = status
            self.final_weights[networks[ended]] = weights.numpy()[ended]
            self.has_diverged = bool(endings["diverged"].any())
        return np.flatnonzero(~ended)

    def running(self) -> Rows:
        return np.flatnonzero(self.statuses == "running")

    def curve_sums(self) -> dict[str, list[float]]:
        return dict(zip(self.epoch_columns, np.array(self.epochs, float).T.tolist(), strict=True))

    def rows(self, folds: Sequence[Fold]) -> list[Row]:
        """Return a row for each network that has stopped. After a divergence, some have not."""
        scores = [dict(zip(self.columns, row, strict=True)) for row in self.table.tolist()]
        iterations, seconds = self.iterations.tolist(), self.seconds.tolist()
        rows = map(network_row, folds, self.statuses, iterations, scores, seconds, strict=True)
        return [row for row in rows if row["status"] != "running"]

    def state_dict(self) -> State:
        return {name: torch.tensor(getattr(self, name)) for name in ARRAYS} | {
            "statuses": self.statuses.tolist(),
            "epoch_columns": self.epoch_columns,
            "epochs": torch.from_numpy(np.array(self.epochs, float)),
            "optimizer_bytes": self.optimizer_bytes,
        }

    def load_state_dict(self, state: State) -> None:
        for name in ARRAYS:
            getattr(self, name)[:] = state[name].numpy()
        self.statuses[:], self.has_diverged = state["statuses"], "diverged" in state["statuses"]
        self.epoch_columns, self.epochs = state["epoch_columns"], state["epochs"].tolist()
        self.seconds_logged = float(self.seconds.sum())
        self.optimizer_bytes = state["optimizer_bytes"]
