"""Each built-in network is made from one input's shape, the output count and its settings."""

import math
from collections.abc import Callable

from torch import nn

from bsbench.models import autoencoder, cnn, densenet, lstm, mlp, resnet, transformer

MODELS: dict[str, Callable[..., nn.Module]] = {
    "mlp": lambda shape, outputs, **settings: mlp.mlp(math.prod(shape), outputs, **settings),
    "cnn": cnn.cnn,
    "autoencoder": lambda _, pixels, hidden: autoencoder.autoencoder(pixels, hidden),
    "resnet8": lambda shape, outputs: resnet.resnet8(shape[0], outputs),
    "resnet34": lambda shape, outputs: resnet.resnet34(shape[0], outputs),
    "senet34": lambda shape, outputs: resnet.resnet34(shape[0], outputs, gated=True),
    "densenet121": lambda shape, outputs: densenet.densenet121(shape[0], outputs),
    "lstm": lambda _, words, **settings: lstm.LanguageModel(words, **settings),
    "transformer": lambda shape, tokens, **sizes: transformer.Transformer(tokens, *shape, **sizes),
}
