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
        # The stem, three blocks (two with a projection), their norms, and the output layer.
        ("model=resnet8", (3, 32, 32), 10, 432 + 4608 + 14_336 + 57_344 + 2 * 336 + 650),
        ("model=autoencoder", (1, 28, 28), 784, 2_837_314),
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


def test_lstm_carries_its_state():
    torch.manual_seed(0)
    model, tokens = LanguageModel(9, 6, 2, 0.0), torch.randint(9, (40, 3))
    expected = model.decoder(model.lstm(model.embedding(tokens))[0])
    first, state = model(tokens[:35])
    torch.testing.assert_close(torch.cat([first, model(tokens[35:], state)[0]]), expected)


def test_transformer_scales_to_gpt2_small():
    sizes = "model.layers=12 model.width=768 model.heads=12 model.tied=true"
    with torch.device("meta"):
        model = build_model(config_of(f"model=transformer {sizes}").model, (1024,), 50_257)
    assert sum(weight.numel() for weight in model.parameters()) == 124_439_808


@pytest.fixture
def transformer():
    torch.manual_seed(0)
    model = build_model(config_of("model=transformer model.width=12 model.heads=3").model, (9,), 7)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    return model.double()


def test_transformer_equals_torchs_own_layers(transformer):
    tokens = torch.randint(7, (2, 6))
    stream = transformer.embedding(tokens) + transformer.positions(torch.arange(6))
    for block in transformer.blocks:
        layer = torch.nn.TransformerEncoderLayer(
            12, 3, 48, 0.0, "gelu", batch_first=True, norm_first=True, dtype=torch.double
        )
        layer.norm1, layer.norm2 = block.attention_norm, block.mlp_norm
        layer.linear1, layer.linear2 = block.mlp_in, block.mlp_out
        attention, packed = layer.self_attn, block.query_key_value
        attention.in_proj_weight, attention.in_proj_bias = packed.weight, packed.bias
        attention.out_proj = block.attention_out
        stream = layer(stream, torch.ones(6, 6, dtype=torch.bool).triu(1))
    torch.testing.assert_close(transformer(tokens), transformer.head(transformer.norm(stream)))


@pytest.mark.parametrize("place", range(9))
def test_no_position_sees_a_later_token(transformer, place):
    tokens = torch.randint(7, (1, 9))
    changed = tokens.clone()
    changed[0, place] = (tokens[0, place] + 1) % 7
    differs = (transformer(tokens) != transformer(changed)).any(2)[0]
    assert differs.tolist() == [False] * place + [True] * (9 - place)
