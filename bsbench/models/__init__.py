"""Our networks. Each is built from one input's shape, the number of outputs and its settings."""

import math
from collections.abc import Callable

from torch import nn

from bsbench.models import cnn, densenet, lstm, mlp, resnet

MODELS: dict[str, Callable[..., nn.Module]] = {
    "mlp": lambda shape, outputs, **settings: mlp.mlp(math.prod(shape), outputs, **settings),
    "cnn": cnn.cnn,
    "resnet34": lambda shape, outputs: resnet.resnet34(shape[0], outputs),
    "senet34": lambda shape, outputs: resnet.resnet34(shape[0], outputs, gated=True),
    "densenet121": lambda shape, outputs: densenet.densenet121(shape[0], outputs),
    "lstm": lambda _, words, **settings: lstm.LanguageModel(words, **settings),
}
