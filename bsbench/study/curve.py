"""A study's results are a row per network, and curves averaged over runs of unequal length."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from bsbench.data.folds import Fold
from bsbench.runs.folder import Row

# A network that has stopped keeps its last value of these. Any other column describes a step,
# and is averaged over the networks that took that step.
KEPT_AFTER_STOPPING = ("train_", "val_", "test_", "grad_norm", "gradient_passes", "restarts")


@dataclass(frozen=True)
class Curve:
    networks: int
    sums: dict[str, list[float]]  # per column and epoch; `training` counts the networks that ran

    @classmethod
    def from_sums(cls, networks: int, epochs: list[Row]) -> Curve:
        names = dict.fromkeys(name for row in epochs for name in row)
        return cls(networks, {n: [float(row.get(n, np.nan)) for row in epochs] for n in names})

    def __add__(self, other: Curve) -> Curve:
        if not (self.networks and other.networks):
            return self if self.networks else other
        epochs = max(len(self.sums["training"]), len(other.sums["training"]))
        sums = {
            name: (self._padded(name, epochs) + other._padded(name, epochs)).tolist()
            for name in self.sums
            if name in other.sums
        }
        return Curve(self.networks + other.networks, sums)

    def means(self) -> list[Row]:
        """Return the rows of metrics.csv. Their seconds add up to the mean time of a network."""
        if not self.networks:
            return []
        training = np.maximum(self.sums["training"], 1)
        columns = {"epoch": list(range(1, len(training) + 1))}  # unless the rows say otherwise
        for name, sums in self.sums.items():
            over_all = name.startswith(
                (*KEPT_AFTER_STOPPING, "seconds", "optimizer_seconds", "training")
            )
            columns[name] = np.divide(sums, self.networks if over_all else training).tolist()
        for name in {"epoch", "step"} & columns.keys():
            columns[name] = [int(value) if value % 1 == 0 else value for value in columns[name]]
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _padded(self, name: str, epochs: int) -> NDArray:
        sums = self.sums[name]
        filler = sums[-1] if name.startswith(KEPT_AFTER_STOPPING) else 0.0
        return np.array(sums + [filler] * (epochs - len(sums)))


class Results(NamedTuple):
    """These are the results of some of a study's networks, such as one block."""

    networks: list[Row]  # the rows of simulations.csv
    curve: Curve
    models: list[dict[str, Tensor]]  # the first simulation's state dicts, one per fold
    optimizer_bytes: int  # per network


def network_row(
    fold: Fold, status: str, iterations: int, scores: Mapping[str, float], seconds: float
) -> Row:
    """Return a network's row of simulations.csv. A network that diverged has no scores."""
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
