"""Build ResNets for 32×32 images, and SENet-34, which adds a gate to each block."""

from torch import Tensor, nn

STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))  # ResNet-34's widths and blocks
SMALL_STAGES = ((16, 1), (32, 1), (64, 1))
GATE_REDUCTION = 16


class SqueezeExcitation(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(
            nn.Linear(width, width // GATE_REDUCTION),
            nn.ReLU(),
            nn.Linear(width // GATE_REDUCTION, width),
            nn.Sigmoid(),
        )

    def forward(self, maps: Tensor) -> Tensor:
        return maps * self.gate(maps.mean((2, 3)))[:, :, None, None]


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, gated: bool) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            *_normalised_convolution(inputs, width, 3, stride),
            nn.ReLU(inplace=True),
            *_normalised_convolution(width, width, 3, 1),
        )
        if gated:
            self.residual.append(SqueezeExcitation(width))
        self.shortcut = nn.Sequential()
        if stride != 1 or inputs != width:
            self.shortcut.extend(_normalised_convolution(inputs, width, 1, stride))

    def forward(self, maps: Tensor) -> Tensor:
        return (self.residual(maps) + self.shortcut(maps)).relu_()


def resnet34(channels: int, classes: int, gated: bool = False) -> nn.Module:
    return _resnet(channels, classes, STAGES, gated)


def resnet8(channels: int, classes: int) -> nn.Module:
    return _resnet(channels, classes, SMALL_STAGES, gated=False)


def _resnet(channels: int, classes: int, stages: tuple, gated: bool) -> nn.Module:
    inputs = stages[0][0]
    layers = [*_normalised_convolution(channels, inputs, 3, 1), nn.ReLU(inplace=True)]
    for width, blocks in stages:
        for _ in range(blocks):
            layers.append(BasicBlock(inputs, width, 1 if width == inputs else 2, gated))
            inputs = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes))


def _normalised_convolution(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]
