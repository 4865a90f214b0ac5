"""A world holds this process's device and rank among the processes that train one model."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed, nn


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_leader(self) -> bool:
        """Return whether this is rank 0, which alone prints and writes to the run's folder."""
        return self.rank == 0

    @property
    def sum_dtype(self) -> torch.dtype:
        return torch.float32 if self.device.type == "mps" else torch.float64

    def add_up(self, tensor: Tensor) -> Tensor:
        """Replace a tensor by its sum over all ranks."""
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def from_leader[T](self, value: T) -> T:
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box, src=0)
        return box[0]

    def from_all[T](self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def leader_says(self, answer: bool) -> bool:
        """Return the leader's answer on every rank, by CPU so that nobody waits for a GPU."""
        return (
            bool(self.add_up(torch.tensor(int(answer and self.is_leader))))
            if self.size > 1
            else answer
        )

    def share_buffers(self, model: nn.Module) -> None:
        """Give every rank the leader's BatchNorm statistics, so that all evaluate one model."""
        if self.size > 1:
            for buffer in model.buffers():
                distributed.broadcast(buffer, src=0)
