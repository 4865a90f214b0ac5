"""This task reconstructs images, with pixels scaled to [0, 1] and not standardised."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from bsbench.config.schema import Config
from bsbench.runs.folder import Metric
from bsbench.tasks.base import Model, Sums
from bsbench.tasks.images import ImageSplit, ImageTask


class ReconstructionTask(ImageTask):
    metric = Metric("loss", higher_is_better=False)

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device)
        self.outputs = math.prod(self.input_shape)

    def make_splits(self) -> dict[str, ImageSplit]:
        brightest = 16.0 if self.config.dataset.name == "digits" else 255.0
        black, white = torch.tensor([[0.0], [brightest]], device=self.device)
        splits = super().make_splits().items()
        return {name: replace(split, mean=black, deviation=white) for name, split in splits}

    def measure(self, model: Model, data: Any, carried: None) -> tuple[Sums, None]:
        """Sum the cross-entropy, which is trained on, and the squared error, which papers quote."""
        pixels = data[0].flatten(1)
        logits = self.checked(model(pixels), len(pixels))
        loss = nn.functional.binary_cross_entropy_with_logits(logits, pixels, reduction="sum")
        return {
            "loss": loss,
            "squared_error": (logits.detach().sigmoid() - pixels).square().sum(),
        }, None

    def for_raw_inputs(self, model: nn.Module) -> nn.Module:
        as_images = nn.Sequential(model, nn.Sigmoid(), nn.Unflatten(1, self.input_shape))
        return super().for_raw_inputs(as_images)
