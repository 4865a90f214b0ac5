"""oneDNN's dense layers against torch's own."""

from copy import deepcopy

import pytest
import torch
from support import assert_same_run
from torch import nn

from bsbench.training import dense

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def both(inputs, outputs, bias=True):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(inputs, outputs, bias), nn.ReLU(inplace=True), nn.Tanh())
    dense.use_onednn(fast := deepcopy(plain))
    return deepcopy(fast), plain.double()  # a copy must use its own weights


@pytest.mark.parametrize("shape, outputs", [((64, 300), 130), ((8, 65, 48), 200), ((700, 90), 40)])
@pytest.mark.parametrize("bias", [True, False])
def test_values_and_two_derivatives_equal_torch_s(shape, outputs, bias):
    results = []
    for model in both(shape[-1], outputs, bias):
        torch.manual_seed(1)
        x = torch.randn(*shape[:-1], 2 * shape[-1]).to(model[0].weight)[..., ::2].requires_grad_()
        assert ("_Linear" in str(model[0](x.flatten(0, -2)).grad_fn)) == (x.dtype == torch.float32)
        wanted = [x, *model.parameters()]
        first = torch.autograd.grad(model(x).sum(), wanted)
        again = torch.autograd.grad(model(x).sum(), wanted, create_graph=True)
        second = torch.autograd.grad(sum(each.square().mean() for each in again), wanted)
        results.append([model(x), *first, *second])
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()


def test_what_only_torch_s_layer_supports_still_works():
    (fast, plain), x = both(300, 130), torch.randn(2, 64, 300)
    torch.testing.assert_close(torch.vmap(fast)(x), plain.float()(x))
    torch.testing.assert_close(*(torch.func.jvp(m, (x,), (x,)) for m in (fast, plain)))
    with torch.autocast("cpu"):
        assert fast(x).dtype == torch.bfloat16


def test_a_run_that_uses_them_resumes_exactly(bench, cut, monkeypatch):
    monkeypatch.setattr("bsbench.training.placing.gains_from_onednn", lambda: True)
    cut(line := "optimizer=muon model.hidden=[256,256] trainer.epochs=2", 1, "cut")
    assert_same_run(bench.train(line, "cut"), bench.train(line))


def test_state_that_was_stored_with_its_channels_last_resumes(bench, cut):
    line = "dataset=digits model=resnet8 optimizer=adam trainer.epochs=2 dataset.limit_train=128"
    run = cut(line, 1, "cut")
    saved = run.checkpoint
    for state in saved["optimizer"]["state"].values():
        for name in [name for name, value in state.items() if value.ndim == 4]:
            state[name] = state[name].contiguous(memory_format=torch.channels_last)
    torch.save(saved, run.path / "checkpoint.pt")
    assert_same_run(bench.train(line, "cut"), bench.train(line))
