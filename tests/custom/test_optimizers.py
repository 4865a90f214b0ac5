"""What a user's optimizer can ask for."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from support import assert_same_run, runs_in

from bsbench.config import compose

MINE = """
import torch
from torch import nn

seen = {}

class Whole(torch.optim.SGD):
    def __init__(self, model, lr=0.1):
        super().__init__(model.parameters(), lr)

def two_rates(model, lr=0.1):
    groups = [{"params": model[1].parameters()}, {"params": model[3].parameters(), "lr": 0.0}]
    return torch.optim.SGD(groups, lr)

class Pairs(torch.optim.SGD):
    def __init__(self, params, lr=0.1):
        params = list(params)
        seen["names"] = [name for name, _ in params]
        super().__init__(params, lr)

class Early(torch.optim.SGD):
    def __init__(self, params, lr=0.1):
        super().__init__(params, lr)
        seen["names"] = self.param_groups[0]["param_names"]

class Late(torch.optim.SGD):
    def __init__(self, params, lr=0.1):
        self.kept = list(params)
        super().__init__(self.kept, lr)

    def step(self):
        assert all(weight.numel() for weight in self.kept)
        seen["names"] = self.param_groups[0]["param_names"]

class Nested(torch.optim.SGD):
    def __init__(self, params, made, maker, text, total_steps):
        seen.update(made=made, maker=maker, text=text, total_steps=total_steps)
        super().__init__(params, 0.1)

class Flat(torch.optim.SGD):
    def step(self):
        if any(weight.ndim != 2 for weight in self.param_groups[0]["params"]):
            raise ValueError("only 2D parameters")
        super().step()

def bigram(vocab_size, sparse):
    return nn.Embedding(vocab_size, vocab_size, sparse=sparse)
"""
THEIRS = "optimizer=pytorch_optimizer"


@pytest.fixture(autouse=True)
def own_files(write_code):
    write_code(mine=MINE)


def seen():
    return __import__("mine").seen


@pytest.mark.parametrize(
    "line",
    [
        "optimizer=torch.optim.Muon optimizer.lr=0.01",
        f"{THEIRS}.SAM +optimizer.base_optimizer=torch.optim.SGD optimizer.lr=0.3"
        " optimizer.closure=true",
        f"{THEIRS}.Lookahead +optimizer.optimizer=torch.optim.Adam optimizer.lr=0.01",
        f"{THEIRS}.AdaHessian optimizer.create_graph=true",
        f"{THEIRS}.SophiaH optimizer.create_graph=true optimizer.lr=0.5",
        f"{THEIRS}.AdamMini optimizer.lr=0.01",
        f"{THEIRS}.SOAP optimizer.lr=0.01",
        f"{THEIRS}.Shampoo optimizer.lr=0.3",
        f"{THEIRS}.Prodigy",
        f"{THEIRS}.Muon",
    ],
    ids=lambda line: line.split()[0].removeprefix("optimizer="),
)
def test_todays_optimizers_learn_and_resume(bench, cut, line):
    line += " model.hidden=[32] trainer.epochs=10"
    whole = bench.train(line)
    assert whole.summary["test_accuracy"] > 0.9
    cut(line, 7, "cut")
    assert_same_run(bench.train(line, "cut"), whole)


def test_the_model_goes_to_a_class_or_a_function_that_asks_for_it(bench):
    line = "trainer.epochs=2"
    whole, ours = (bench.train(f"optimizer={name} {line}") for name in ("mine.Whole", "sgd"))
    torch.testing.assert_close(whole.checkpoint["model"], ours.checkpoint["model"])
    short, long = (bench.train(f"optimizer=mine.two_rates trainer.epochs={n}") for n in (1, 2))
    is_same = {
        k: torch.equal(w, long.checkpoint["model"][k]) for k, w in short.checkpoint["model"].items()
    }
    assert is_same == {"1.weight": False, "1.bias": False, "3.weight": True, "3.bias": True}


@pytest.mark.parametrize("name", ["Pairs", "Early", "Late"])
def test_names_of_the_weights(bench, name):
    bench.train(f"optimizer=mine.{name} trainer.epochs=1")
    assert seen()["names"] == ["1.weight", "1.bias", "3.weight", "3.bias"]


def test_nested_targets_are_built_and_followed(bench, write_code):
    Path("conf/optimizer").mkdir(parents=True)
    Path("conf/optimizer/nested.yaml").write_text(
        "_target_: mine.Nested\n_partial_: true\ntext: rates.json\n"
        "made: {_target_: helper.twice, _args_: [2]}\n"
        "maker: {_target_: builtins.int, _partial_: true, base: 2}"
    )
    for factor in 2, 3:
        write_code(helper=f"def twice(x): return {factor} * x")
        assert bench("train --config-dir conf optimizer=nested trainer.epochs=2").status == 0
    assert (seen()["made"], seen()["maker"]("11"), seen()["text"]) == (6, 3, "rates.json")
    assert seen()["total_steps"] == 24 and len(runs_in()) == 2


def test_a_wrapper_hands_on_the_rate_and_the_decay(bench):
    inner = "+optimizer.optimizer._target_=torch.optim.SGD +optimizer.optimizer.momentum=0.9"
    line = "optimizer.lr=0.05 optimizer.weight_decay=0.01 trainer.epochs=2"
    wrapped = bench.train(f"{THEIRS}.Lookahead +optimizer.k=999 {inner} {line}")
    torch.testing.assert_close(
        wrapped.checkpoint["model"], bench.train(f"optimizer=sgdm {line}").checkpoint["model"]
    )


@pytest.mark.parametrize(
    "line, advice",
    [
        (f"{THEIRS}.SAM +optimizer.base_optimizer=torch.optim.SGD", "optimizer.closure=true"),
        (f"{THEIRS}.SAM +optimizer.base_optimizer=torch.optim.SDG", "Did you mean"),
        (f"{THEIRS}.Lookahead", "needs +optimizer.optimizer="),
        (f"{THEIRS}.AdaHessian", "optimizer.create_graph=true"),
        ("optimizer=mine.Flat", "optimizer.matrices_only=true"),
        ("optimizer=muon model.hidden=[]", "the model has none"),
    ],
)
def test_mistakes_get_one_line(bench, line, advice):
    assert advice in bench.refusal(f"train {line}")


def test_second_derivatives_pass_through_attention(bench, toy_ptb):
    line = f"dataset=ptb model=transformer {THEIRS}.AdaHessian optimizer.create_graph=true"
    assert bench.train(f"{line} trainer.steps=3").summary["status"] == "finished"


@pytest.mark.parametrize("optimizer", ["sgd", "sgdm optimizer.weight_decay=0.01", "adam", "pr"])
def test_sparse_gradients_give_the_dense_result(bench, toy_ptb, optimizer):
    line = f"dataset=ptb model=mine.bigram optimizer={optimizer} trainer.epochs=2 +model.sparse"
    sparse, dense = (bench.train(f"{line}={value}") for value in ("true", "false"))
    torch.testing.assert_close(
        sparse.checkpoint["model"], dense.checkpoint["model"], rtol=1e-3, atol=1e-4
    )


def test_an_optimizer_for_sparse_gradients_gets_them(bench, toy_ptb):
    line = "dataset=ptb model=mine.bigram +model.sparse=true optimizer=torch.optim.SparseAdam"
    losses = bench.train(f"{line} trainer.epochs=2").metrics.test_loss
    assert losses[1] < losses[0]


def test_an_optional_closure_is_charged_only_the_gradients_that_it_uses(bench):
    line = "optimizer=torch.optim.AdamW trainer.epochs=2"
    assert_same_run(bench.train(f"{line} optimizer.closure=true"), bench.train(line))
    sam = f"{THEIRS}.SAM +optimizer.base_optimizer=torch.optim.SGD optimizer.lr=0.1"
    assert (
        bench.train(f"{sam} optimizer.closure=true trainer.epochs=2").summary["gradient_passes"]
        == 4
    )


def test_a_new_built_in_optimizer_is_one_config_file(bench, monkeypatch):
    shutil.copytree(compose.PUBLISHED, "published")
    monkeypatch.setattr(compose, "PUBLISHED", Path("published").absolute())
    Path("published/optimizer/radam.yaml").write_text("_target_: torch.optim.RAdam\nlr: 0.01\n")
    summary = bench.train("--config-dir . optimizer=radam trainer.epochs=9").summary
    assert summary["optimizer"] == "radam" and summary["test_accuracy"] > 0.8


def test_a_users_option_file_takes_the_place_of_a_published_one(bench):
    Path("conf/optimizer").mkdir(parents=True)
    Path("conf/optimizer/lion.yaml").write_text("_target_: torch.optim.RAdam\nlr: 0.01\n")
    line = "optimizer=lion,mars +optimizer.decoupled_weight_decay=true trainer.epochs=1"
    assert bench(f"train -m --config-dir conf {line}").status == 0
    lion, mars = (yaml.safe_load((run.path / "config.yaml").read_text()) for run in runs_in())
    assert lion["optimizer"]["_target_"] == "torch.optim.RAdam"
    assert lion["optimizer"]["decoupled_weight_decay"]
    assert "decoupled_weight_decay" not in mars["optimizer"]
