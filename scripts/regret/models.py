"""Networks that bsbench does not ship."""

import torch
from torch import Tensor, nn


class VisionTransformer(nn.Module):
    def __init__(self, num_classes: int, width: int = 32, layers: int = 2) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, width, kernel_size=2, stride=2)
        self.positions = nn.Parameter(0.02 * torch.randn(16, width))
        self.blocks = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(
                    width, 4, 2 * width, dropout=0.0, batch_first=True, norm_first=True
                )
                for _ in range(layers)
            )
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, num_classes))

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patches(images).flatten(2).transpose(1, 2) + self.positions
        return self.head(self.blocks(tokens).mean(1))


def batch_norm_cnn(num_classes: int, width: int = 16, layers: int = 3) -> nn.Module:
    stack: list[nn.Module] = []
    for inputs in [1] + [width] * (layers - 1):
        stack += [nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
    return nn.Sequential(
        *stack, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, num_classes)
    )


class Residual(nn.Sequential):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + super().forward(inputs)


def residual_mlp(num_classes: int, width: int = 48, blocks: int = 6) -> nn.Module:
    stack = [
        Residual(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Dropout(0.1))
        for _ in range(blocks)
    ]
    return nn.Sequential(nn.Flatten(), nn.Linear(64, width), *stack, nn.Linear(width, num_classes))


class TextTransformer(nn.Module):
    def __init__(self, vocab_size: int, width: int = 32, window: int = 10) -> None:
        super().__init__()
        self.words = nn.Embedding(vocab_size, width)
        self.positions = nn.Parameter(torch.randn(window, 1, width))
        self.block = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.0, norm_first=True)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab_size))

    def forward(self, tokens: Tensor) -> Tensor:
        later = nn.Transformer.generate_square_subsequent_mask(len(tokens))
        return self.head(self.block(self.words(tokens) + self.positions[: len(tokens)], later))


class RowGru(nn.Module):
    def __init__(self, num_classes: int, width: int = 32) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(8, width, batch_first=True), nn.Linear(width, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.gru(images[:, 0])[0][:, -1])


def tanh_mlp(in_features: int, num_classes: int, width: int = 32) -> nn.Module:
    return nn.Sequential(nn.Linear(in_features, width), nn.Tanh(), nn.Linear(width, num_classes))


def group_norm_cnn(num_classes: int, width: int = 16) -> nn.Module:
    stack: list[nn.Module] = []
    for inputs in 1, width:
        stack += [nn.Conv2d(inputs, width, 3), nn.GroupNorm(4, width), nn.SiLU()]
    return nn.Sequential(*stack, nn.Flatten(), nn.Linear(16 * width, num_classes))


class Mixer(nn.Module):
    def __init__(self, num_classes: int, width: int = 24) -> None:
        super().__init__()

        def mixing(size: int) -> nn.Module:
            return Residual(nn.LayerNorm(size), nn.Linear(size, 32), nn.GELU(), nn.Linear(32, size))

        self.rows, self.head = nn.Linear(8, width), nn.Linear(width, num_classes)
        self.across, self.within = mixing(8), mixing(width)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.within(self.across(self.rows(images[:, 0]).mT).mT).mean(1))
