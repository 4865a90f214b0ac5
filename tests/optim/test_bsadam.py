import copy
import math

import numpy as np
import pytest
import torch

from bsbench.optim import Bsadam, bsadam_fused, bsadam_update
from bsbench.optim.bound_schedule import bounds_at

LOW, HIGH = 0.01, 0.5
RISE = {
    "linear": lambda t, n: LOW + t * (HIGH - LOW) / n,
    "exponential": lambda t, n: LOW * (HIGH / LOW) ** (t / n),
    "trigonometric": lambda t, n: LOW + (HIGH - LOW) * math.sin(t / n * math.pi / 2),
}
FALL = {
    "linear": lambda t, n: HIGH - t * (HIGH - LOW) / n,
    "exponential": lambda t, n: HIGH * (LOW / HIGH) ** (t / n),
    "trigonometric": lambda t, n: HIGH - (HIGH - LOW) * math.sin(t / n * math.pi / 2),
}


def algorithm_1(w, batches, epochs, schedule, decay):
    """The paper's three loops, in NumPy."""
    m, v, k, n = 0, 0, 0, 2 * epochs // 5
    clips = [(RISE[schedule](t, n), HIGH) for t in range(1, n + 1)]
    clips += [(LOW, FALL[schedule](t, n)) for t in range(1, n + 1)]
    for lower, upper in clips:
        for scale in batches:
            k += 1
            g = scale * np.sin(w) + decay * w
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            rate = math.sqrt(1 - 0.999**k) / (1 - 0.9**k) * 1e-3 / (np.sqrt(v) + 1e-8)
            w = w - np.clip(rate, lower, upper) * m
    for _ in range(epochs // 5):
        for scale in batches:
            w = w - LOW * (scale * np.sin(w) + decay * w)
    return w


def bsadam(weights, **settings):
    return Bsadam(weights, **{"min_lr": LOW, "max_lr": HIGH, "total_steps": 10} | settings)


def descend(optimizer, steps):
    for _ in range(steps):
        for group in optimizer.param_groups:
            for weight in group["params"]:
                weight.grad = 0.02 * weight.detach().sin()
        optimizer.step()


def vector(size=20, dtype=torch.float64):
    return torch.randn(size, generator=torch.Generator().manual_seed(0)).to(dtype)


@pytest.mark.parametrize("schedule", RISE)
@pytest.mark.parametrize("decay", [0, 1e-3])
@pytest.mark.parametrize("form", ["whole", "in pieces", "foreach"])
def test_follows_algorithm_1(schedule, decay, form, monkeypatch):
    if form == "in pieces":
        monkeypatch.setattr(bsadam_update, "PIECE_ELEMENTS", 7)
    if form == "foreach":
        monkeypatch.setattr(bsadam_update, "update_one_by_one", bsadam_update.update_foreach)
    rng = np.random.default_rng(0)
    start = rng.normal(size=60)
    batches = rng.uniform(0.5, 1.5, (3, 60)) * np.logspace(-5, 0, 60)  # both clips, and neither
    w = torch.tensor(start)
    optimizer = bsadam(
        [w], total_steps=30, steps_per_epoch=3, schedule=schedule, weight_decay=decay
    )
    for step in range(30):
        w.grad = torch.tensor(batches[step % 3]) * w.sin()
        optimizer.step()
    np.testing.assert_allclose(w, algorithm_1(start, batches, 10, schedule, decay), rtol=1e-11)


def test_open_bounds_give_adam():
    ours, theirs = vector(), vector()
    far = {"min_lr": 1e-12, "max_lr": 1e12, "schedule": "exponential", "total_steps": 10**6}
    descend(bsadam([ours], eps=0.0, **far), 20)
    descend(torch.optim.Adam([theirs], eps=0.0), 20)
    torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=0)


def test_phases_of_125_epochs_and_beyond():
    settings = {"min_lr": LOW, "max_lr": HIGH, "total_steps": 250, "steps_per_epoch": 2}
    by_epoch = [bounds_at(2 * epoch, **settings) for epoch in range(130)]
    assert [bounds.phase for bounds in by_epoch] == [1] * 50 + [2] * 50 + [3] * 30
    assert by_epoch[49] == (1, HIGH, HIGH)
    assert by_epoch[50] == pytest.approx((2, LOW, 0.4902))


@pytest.mark.parametrize(
    "name, value",
    [("min_lr", 0), ("min_lr", -1.5), ("min_lr", 0.7), ("total_steps", 0), ("schedule", "cubic")],
)
def test_bad_settings_are_quoted(name, value):
    with pytest.raises(ValueError, match=f"{name}.*{value}"):
        bsadam([vector()], **{name: value})


def test_warm_up_from_zero_idle_parameter_and_late_group():
    w, idle, late = vector(), vector(), vector()
    w[0] = 0  # a zero gradient at a zero rate
    optimizer = bsadam([w, idle], lr=0.0, eps=0.0)
    w.grad = w.sin()
    optimizer.step()
    assert w.isfinite().all() and torch.equal(idle, vector())
    optimizer.add_param_group({"params": [late], "lr": 1e-3})
    descend(optimizer, 3)
    assert late.isfinite().all() and late.norm() < vector().norm()


def test_loaded_state_overrules_the_constructor():
    w = vector()
    optimizer = bsadam([w], schedule="exponential", weight_decay=0.1)
    descend(optimizer, 3)
    twin = w.clone()
    other = Bsadam([twin], lr=1.0, min_lr=1, max_lr=2, total_steps=999, betas=(0.1, 0.2))
    other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    descend(optimizer, 9)
    descend(other, 9)
    assert torch.equal(w, twin)


def test_bf16_stays_close_to_fp32():
    half, full = vector(dtype=torch.bfloat16), vector(dtype=torch.bfloat16).float()
    for w in half, full:
        optimizer = bsadam([w])
        for _ in range(4):
            w.grad = w.clone()
            optimizer.step()
    assert (full - vector()).abs().max() > 0.3
    torch.testing.assert_close(half.float(), full, rtol=0.03, atol=0.01)


def test_grad_scaler_with_clipping():
    results = []
    for scaled in False, True:
        w = vector(dtype=torch.float32).requires_grad_()
        optimizer, scaler = bsadam([w]), torch.amp.GradScaler("cpu", enabled=scaled)
        for _ in range(10):
            optimizer.zero_grad()
            scaler.scale(w.square().sum()).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_([w], 1.0)
            scaler.step(optimizer)
            scaler.update()
        results.append(w)
    torch.testing.assert_close(*results)


def test_keeps_two_tensors_per_parameter():
    w = vector()
    optimizer = bsadam([w])
    descend(optimizer, 10)
    assert sum(torch.is_tensor(value) for value in optimizer.state[w].values()) == 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_fused_equals_plain_and_compiles_once(device):
    def weights():
        size = bsadam_fused.MIN_ELEMENTS
        kernel = vector(4 * size).view(-1, 8, 2, 2).contiguous(memory_format=torch.channels_last)
        return [w.float().to(device) for w in (kernel, vector(size + 3), vector())]

    plain, fused = weights(), weights()
    descend(bsadam(plain, weight_decay=1e-3), 10)
    optimizer = bsadam(fused, weight_decay=1e-3, fused=True)
    descend(optimizer, 1)
    with torch.compiler.set_stance("fail_on_recompile"):
        descend(optimizer, 9)
    torch.testing.assert_close(fused, plain)


def test_rate_statistics_by_hand():
    # After one step the rate is lr / ((1 − β1)·|g|): 0.001, 0.1, 0.2 and 10.
    w = torch.zeros(4, dtype=torch.float64)
    optimizer = bsadam([w], total_steps=245, eps=0.0)  # 98 epochs in phase 1
    w.grad = torch.tensor([10, 0.1, 0.05, 0.001], dtype=torch.float64)
    optimizer.step()
    columns = optimizer.diagnostics()
    assert (columns["clipped_lower"], columns["clipped_upper"]) == (0.25, 0.25)
    assert columns["lower_bound"] == pytest.approx(0.015)
    assert columns["rate_q50"] == pytest.approx(0.15)
