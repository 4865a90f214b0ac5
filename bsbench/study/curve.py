"""Learning curves averaged over networks that stop at different epochs."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bsbench.training.loop import Row

# A network that has stopped keeps its last value of these. Any other column describes a step,
# and is averaged over the networks that took that step.
KEPT_AFTER_STOPPING = ("_loss", "_accuracy", "grad_norm", "gradient_passes", "restarts")


@dataclass(frozen=True)
class Curve:
    networks: int
    sums: dict[str, list[float]]  # per column and epoch; `training` counts the networks that ran

    @classmethod
    def from_sums(cls, networks: int, epochs: list[Row]) -> "Curve":
        return cls(networks, {name: [float(row[name]) for row in epochs] for name in epochs[0]})

    def __add__(self, other: "Curve") -> "Curve":
        if not self.networks:
            return other
        epochs = max(len(self.sums["training"]), len(other.sums["training"]))
        sums = {n: (self._padded(n, epochs) + other._padded(n, epochs)).tolist() for n in self.sums}
        return Curve(self.networks + other.networks, sums)

    def means(self) -> list[Row]:
        """The rows of metrics.csv. `seconds` add up to the mean time of a network."""
        training = np.maximum(self.sums["training"], 1)
        columns = {}
        for name, sums in self.sums.items():
            over_all = name.endswith(KEPT_AFTER_STOPPING) or name in ("seconds", "training")
            columns[name] = np.divide(sums, self.networks if over_all else training).tolist()
        return [
            {"epoch": epoch} | dict(zip(columns, values, strict=True))
            for epoch, values in enumerate(zip(*columns.values(), strict=True), start=1)
        ]

    def _padded(self, name: str, epochs: int) -> NDArray:
        sums = self.sums[name]
        filler = sums[-1] if name.endswith(KEPT_AFTER_STOPPING) else 0.0
        return np.array(sums + [filler] * (epochs - len(sums)))
