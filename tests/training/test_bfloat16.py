import pytest
import torch
from support import assert_same_run, config_of

from bsbench.seeds import CPU
from bsbench.tasks import make_task
from bsbench.training.bfloat16 import ProductsInFloat32
from bsbench.training.methods import build_method
from bsbench.training.world import World


@pytest.fixture
def plain_cpu(monkeypatch):
    monkeypatch.setattr("bsbench.training.stepping.lacks_bfloat16", lambda _: True)


@pytest.mark.parametrize(
    "product",
    [
        lambda a, b: a @ b,
        lambda a, b: a.mm(b),
        lambda a, b: torch.addmm(a, a, b, beta=2, alpha=-0.5),
        lambda a, b: torch.baddbmm(a[None], a[None], b[None], beta=2),
    ],
)
def test_a_product_is_the_exact_one_rounded(product):
    # Whole numbers, whose sums float32 holds exactly and bfloat16 does not.
    a, b = torch.randint(-99, 99, (2, 40, 40), generator=torch.Generator().manual_seed(0))
    with ProductsInFloat32() as mode:
        assert product(a.float(), b.float()).dtype == torch.float32 and not mode.was_needed
        result = product(a.bfloat16(), b.bfloat16())
    assert mode.was_needed
    assert torch.equal(result, product(a.double(), b.double()).bfloat16())


@pytest.mark.parametrize(
    "optimizer, stays",
    [("muon", True), ("torch.optim.Muon", True), ("torch.optim.NAdam", False), ("adamw", False)],
)
def test_it_stays_only_for_an_optimizer_that_needs_it(plain_cpu, optimizer, stays):
    config = config_of(f"optimizer={optimizer} model.hidden=[16,16]")
    method, resumed = (build_method(make_task(config, CPU), config, 0, World(CPU)) for _ in "ab")
    method.step(0)
    resumed.load_state_dict(method.state_dict())
    assert bool(method.stepper.widening) == bool(resumed.stepper.widening) == stays


def test_muon_resumes_exactly_with_it(bench, cut, plain_cpu):
    line = "optimizer=muon model.hidden=[16,16] trainer.epochs=2"
    cut(line, 1, "cut")
    assert_same_run(bench.train(line, "cut"), bench.train(line))
