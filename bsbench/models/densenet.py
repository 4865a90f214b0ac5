"""Build DenseNet-121 for 32×32 images."""

import torch
from torch import Tensor, nn

BLOCKS = (6, 12, 24, 16)
GROWTH = 32
BOTTLENECK = 128


class DenseLayer(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.new_maps = nn.Sequential(
            *_preactivated_convolution(inputs, BOTTLENECK, 1),
            *_preactivated_convolution(BOTTLENECK, GROWTH, 3),
        )

    def forward(self, maps: Tensor) -> Tensor:
        return torch.cat([maps, self.new_maps(maps)], dim=1)


def densenet121(channels: int, classes: int) -> nn.Module:
    width = 2 * GROWTH
    layers: list[nn.Module] = [nn.Conv2d(channels, width, 3, padding=1, bias=False)]
    for block, depth in enumerate(BLOCKS):
        if block > 0:
            layers += [*_preactivated_convolution(width, width // 2, 1), nn.AvgPool2d(2)]
            width //= 2
        for _ in range(depth):
            layers.append(DenseLayer(width))
            width += GROWTH
    layers += [nn.BatchNorm2d(width), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(width, classes))


def _preactivated_convolution(inputs: int, outputs: int, kernel: int) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return [nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), convolution]
