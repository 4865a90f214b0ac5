import pytest
import torch
from support import config_of

from bsbench.models import MODELS
from bsbench.models.lstm import LanguageModel


def build_model(settings, shape, outputs):
    return MODELS[settings.name](shape, outputs, **settings.model_dump(exclude={"name"}))


@pytest.mark.parametrize(
    "line, shape, classes, count",
    [
        ("model=resnet34", (3, 32, 32), 10, 21_282_122),
        ("model=resnet34", (3, 32, 32), 100, 21_328_292),
        ("model=densenet121", (3, 32, 32), 10, 6_956_298),
        ("model=densenet121", (3, 32, 32), 100, 7_048_548),
        ("model=senet34", (3, 32, 32), 10, 21_443_318),
        ("model=senet34", (3, 32, 32), 100, 21_489_488),
        ("model=mlp", (1, 28, 28), 10, 785 * 256 + 257 * 10),
        ("model=cnn", (1, 28, 28), 10, 26 * 32 + (32 * 12 * 12 + 1) * 10),
    ],
)
def test_image_models(line, shape, classes, count):
    model = build_model(config_of(line).model, shape, classes)
    assert sum(weight.numel() for weight in model.parameters()) == count
    assert model(torch.zeros(2, *shape)).shape == (2, classes)


@pytest.mark.parametrize("layers", [1, 2])
def test_lstm_size(layers):
    model = build_model(config_of(f"model=lstm model.layers={layers}").model, (), 10_000)
    count = 2 * 650 * 10_000 + 10_000 + layers * 4 * 650 * (2 * 650 + 2)
    assert sum(weight.numel() for weight in model.parameters()) == count


def test_lstm_carries_its_state_and_decodes_like_a_linear_layer():
    torch.manual_seed(0)
    model, tokens = LanguageModel(9, 6, 2, 0.0), torch.randint(9, (40, 3))
    expected = model.decoder(model.lstm(model.embedding(tokens))[0])
    first, state = model(tokens[:35])
    torch.testing.assert_close(torch.cat([first, model(tokens[35:], state)[0]]), expected)
