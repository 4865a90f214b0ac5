"""Build a network of one convolution, one pooling and one linear layer."""

from torch import nn

KERNEL = 5


def cnn(image_shape: tuple[int, ...], classes: int, filters: int) -> nn.Module:
    channels, height, width = image_shape
    pooled_pixels = ((height - KERNEL + 1) // 2) * ((width - KERNEL + 1) // 2)
    return nn.Sequential(
        nn.Conv2d(channels, filters, KERNEL),
        # Pooling commutes with ReLU, and pooling first leaves ReLU a quarter of the work.
        nn.MaxPool2d(2),
        nn.Flatten(),  # before ReLU, whose gradient is slow between two memory layouts
        nn.ReLU(),
        nn.Linear(filters * pooled_pixels, classes),
    )
