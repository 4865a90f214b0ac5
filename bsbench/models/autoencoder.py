"""Build Hinton and Salakhutdinov's deep autoencoder, a usual test of second-order methods."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

MNIST_PIXELS, MNIST_HIDDEN = 784, (1000, 500, 250, 30)
LEAST_UNITS = 8
CONNECTIONS = 15


def autoencoder(pixels: int, hidden: Sequence[int] | None) -> nn.Module:
    """Build logistic layers around a linear code layer. The output is one logit per pixel."""
    share = min(pixels / MNIST_PIXELS, 1)
    hidden = hidden or [max(round(share * units), LEAST_UNITS) for units in MNIST_HIDDEN]
    layers: list[nn.Module] = [nn.Flatten()]
    for widths in [pixels, *hidden], [*reversed(hidden), pixels]:
        for inputs, outputs in pairwise(widths):
            layers += [_sparsely_started(inputs, outputs), nn.Sigmoid()]
        layers.pop()
    return nn.Sequential(*layers)


def _sparsely_started(inputs: int, outputs: int) -> nn.Linear:
    """Make a layer with Martens's sparse initialisation. With torch's, the gradient vanishes."""
    layer = nn.Linear(inputs, outputs)
    with torch.no_grad():
        is_connected = torch.rand(outputs, inputs).argsort(1) < CONNECTIONS
        layer.weight.normal_().mul_(is_connected)
        layer.bias.zero_()
    return layer
