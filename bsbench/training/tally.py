"""Add up a task's sums over batches and ranks."""

import math

import torch

from bsbench.tasks.base import Sums, count_key
from bsbench.training.world import World


class Tally:
    """A tally adds up sums over batches on the device, so that no step waits for the host."""

    def __init__(self, world: World) -> None:
        self.world, self.targets = world, 0
        self.sums: Sums = {}

    def add(self, sums: Sums, targets: int) -> None:
        self.targets += targets
        for name, value in sums.items():
            if name in self.sums:
                self.sums[name].add_(value)
            else:
                self.sums[name] = value.to(self.world.device, self.world.sum_dtype, copy=True)

    def totals(self) -> dict[str, float]:
        """Return the sums over all batches and ranks."""
        totals = self.world.add_up(torch.stack(list(self.sums.values())))
        return dict(zip(self.sums, totals.tolist(), strict=True))

    def means(self) -> dict[str, float]:
        totals = self.totals()
        counts = {name: totals.get(count_key(name), self.targets) for name in totals}
        names = [name for name in totals if not name.startswith(count_key(""))]
        return {name: totals[name] / (counts[name] or math.nan) for name in names}
