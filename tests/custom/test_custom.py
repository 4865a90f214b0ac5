"""A user's optimizers and models."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from support import IMAGES, assert_same_run, dark_and_light, jobs_of, runs_in

from bsbench.custom import fingerprint
from bsbench.runs.identity import run_name

MINE = """
import time, torch

class Plain(torch.optim.Optimizer):
    def __init__(self, params, lr, betas=(0.9, 0.99)):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        import helper
        for group in self.param_groups:
            for weight in group["params"]:
                weight -= helper.FACTOR * group["lr"] * weight.grad

class Twice(Plain):
    def step(self, closure):
        assert closure() == closure()
        super().step()

class Net(torch.nn.Module):
    def __init__(self, input_shape, num_classes, width=4):
        super().__init__()
        self.convolution = torch.nn.Conv2d(input_shape[0], width, 3)
        self.norm = torch.nn.BatchNorm2d(width)
        self.last = torch.nn.LazyLinear(num_classes)

    def forward(self, images):
        return self.last(self.norm(self.convolution(images)).view(len(images), -1))

def linear(in_features, num_classes):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(in_features, num_classes))

def drawn():
    import numpy, random
    model = linear(64, 10)
    model[1].bias.data = torch.tensor(numpy.random.rand(10) + random.random()).float()
    return model

class Telling(Plain):
    calls = 0

    def diagnostics(self):
        self.calls += 1
        late = {"late": torch.ones(())} if self.calls > 1 else {}
        return {"calls": self.calls, "lr": 7, "seed": 9, "=1": 2, **late}

class Slow(torch.optim.SGD):
    def step(self, closure):
        closure(), time.sleep(0.005), closure()

class SlowNet(torch.nn.Linear):
    def __init__(self):
        super().__init__(64, 10)

    def forward(self, images):
        time.sleep(0.02)
        return super().forward(images.flatten(1))

class Auxiliary(SlowNet):
    def forward(self, images):
        return (super().forward(images),) * 2 if self.training else super().forward(images)

def bigram(vocab_size):
    return torch.nn.Embedding(vocab_size, vocab_size)
"""
READER = """
import json, torch

RATE = json.load(open("NAME.json")) if "NAME" == "AtImport" else None

def NAME(params):
    open("log.txt", "a").write("built")
    return torch.optim.SGD(params, RATE or json.load(open("NAME.json")))
"""
PLAIN = "optimizer=custom optimizer._target_=mine.Plain optimizer.lr=0.1 trainer.epochs=2"
NET = "model=custom model._target_=mine.Net"
SCHEDULE_FREE = "optimizer=custom optimizer._target_=schedulefree.AdamWScheduleFree"
LBFGS = "optimizer=custom optimizer._target_=torch.optim.LBFGS +optimizer.max_iter=3"
LBFGS += " +optimizer.line_search_fn=strong_wolfe"


@pytest.fixture(autouse=True)
def own_files(write_code):
    write_code(mine=MINE, helper="FACTOR = 1")


@pytest.mark.parametrize("data", ["", "dataset=iris dataset.folds=2"])
def test_own_sgd_gets_our_seeds_and_schedule(bench, data):
    own = bench.train(f"{PLAIN} +optimizer.betas=[0.5,0.5] trainer.epochs=5 {data}")
    ours = bench.train(f"optimizer=sgd trainer.epochs=5 {data}")
    assert own.summary["optimizer"] == "Plain" and "Plain-lr0.1" in own.path.name
    assert own.metrics.test_loss.tolist() == pytest.approx(
        ours.metrics.test_loss.tolist(), rel=1e-5
    )


def test_an_edit_to_an_imported_module_is_a_new_run_and_a_comment_is_not(bench, write_code):
    for code in "FACTOR = 1", '"""Says who?"""\n\nFACTOR  =  1  # me', "FACTOR = 2":
        write_code(helper=code)
        assert bench(f"train {PLAIN}").status == 0
    assert len({run.summary["test_loss"] for run in runs_in()}) == len(runs_in()) == 2


@pytest.mark.parametrize("name", ["AtImport", "WhenBuilt"])
def test_an_edit_to_a_file_that_it_reads_is_a_new_run(bench, write_code, name):
    for rate in 0.1, 0.1, 0.01:
        Path(f"{name}.json").write_text(str(rate))
        write_code(reader=READER.replace("NAME", name))
        assert bench(f"train optimizer=reader.{name} trainer.epochs=1").status == 0
    assert len({run.summary["test_loss"] for run in runs_in()}) == len(runs_in()) == 2


def test_format_1_knew_code_by_its_bytes_and_is_still_skipped(bench):
    run = bench.train(PLAIN, "out")
    summary = run.summary | {"format": 1, "optimizer_code": run.summary["optimizer_source"]}
    del summary["optimizer_source"]
    (run.path / "summary.json").write_text(json.dumps(summary))
    facts = {key: summary[key] for key in ("accelerator", "world_size", "data_fingerprint")}
    name = run_name(
        *jobs_of(f"{PLAIN} trainer.precision=fp32 optimizer.weight_decay=null"),
        facts | {"optimizer_code": summary["optimizer_code"]},
    )
    run.path.rename(f"out/{name}")
    assert "1 skipped, 1 finished" in bench(f"train -m {PLAIN} seed=0,1 output_dir=out").out
    bench("report out")
    assert pd.read_csv("out/report/summary.csv").seeds.tolist() == [2]


def test_seed_reaches_numpy_and_random(bench):
    line = "model=mine.drawn optimizer=sgd trainer.epochs=1"
    assert_same_run(bench.train(line), bench.train(line))


def test_dotted_names_share_a_sweep(bench):
    bench("train -m optimizer=mine.Plain,adam model=mine.linear optimizer.lr=0.1 trainer.epochs=2")
    assert [run.summary["optimizer"] for run in runs_in()] == ["Plain", "adam"]
    assert "Skipped" in bench(f"train {PLAIN} model=custom model._target_=mine.linear").out


def test_diagnostics_become_columns_and_replace_nothing(bench):
    run = bench.train("optimizer=mine.Telling optimizer.lr=0.1 trainer.epochs=2 scheduler=constant")
    assert run.metrics.calls.tolist() == [1, 2] and run.metrics.late.isna().tolist() == [
        True,
        False,
    ]
    assert run.metrics.lr.tolist() == [0.1] * 2 and run.metrics["optimizer.lr"].tolist() == [7] * 2
    assert run.summary["seed"] == 0 and "optimizer.=1" in run.metrics
    assert run.summary["optimizer_state_bytes"] == 0


def test_optimizer_seconds_leave_the_closure_out(bench):
    summary = bench.train("optimizer=mine.Slow model=mine.SlowNet trainer.epochs=1").summary
    assert 12 * 0.005 < summary["optimizer_seconds"] < 12 * 0.02 < summary["seconds"] / 2


def test_schedule_free_gets_no_decay_unless_that_is_asked_for(bench):
    line = f"{SCHEDULE_FREE} optimizer.lr=0.01 trainer.epochs=5"
    assert bench.train(line).metrics.lr.tolist() == [0.01] * 5
    assert "name: constant" in bench(f"train {line} --cfg job").out
    assert bench.train(f"{line} scheduler=step").summary["lr"] == pytest.approx(0.001)


def test_an_optimizer_may_take_views_of_our_convolutions(bench):
    dark_and_light()  # three channels, for which the layouts differ
    assert bench.train(f"{IMAGES} {LBFGS} trainer.epochs=1").summary["status"] == "finished"


def test_option_file_makes_a_named_optimizer(bench):
    Path("conf/optimizer").mkdir(parents=True)
    Path("conf/optimizer/simple.yaml").write_text("_target_: mine.Plain\nlr: 0.1")
    bench(
        "train -m --config-dir conf optimizer=simple,adam trainer.epochs=1 optimizer.weight_decay=0"
    )
    assert [run.summary["optimizer"] for run in runs_in()] == ["adam", "simple"]


@pytest.mark.parametrize(
    "optimizer",
    [
        LBFGS,
        f"{SCHEDULE_FREE} optimizer.lr=0.01 scheduler=constant",
        "optimizer=custom optimizer._target_=pytorch_optimizer.AdaBound optimizer.lr=0.01",
    ],
    ids=["LBFGS", "schedulefree", "AdaBound"],
)
def test_other_peoples_optimizers_learn_and_resume(bench, cut, optimizer):
    line = f"{optimizer} {NET} trainer.epochs=4"
    whole = bench.train(line)
    assert whole.summary["test_accuracy"] > 0.85
    cut(line, 2, "cut")
    assert_same_run(bench.train(line, "cut"), whole)


def test_closure_sees_one_batch_and_its_passes_are_counted(bench, toy_ptb):
    run = bench.train(f"{LBFGS} {NET} trainer.epochs=1")
    assert run.summary["gradient_passes"] > 2
    assert run.checkpoint["model"]["norm.num_batches_tracked"] == 12
    twice = "optimizer=custom optimizer._target_=mine.Twice optimizer.lr=1"
    run = bench.train(f"{twice} {toy_ptb} trainer.epochs=1")  # with dropout and a carried state
    assert run.summary["gradient_passes"] == 2


def test_schedule_free_is_scored_in_its_eval_mode(bench, cut):
    saved = cut(f"{SCHEDULE_FREE} scheduler=constant trainer.epochs=2", 1, "cut").checkpoint
    assert saved["optimizer"]["param_groups"][0]["train_mode"] is False


def test_own_code_on_two_ranks(bench):
    line = f"{LBFGS} model=custom model._target_=mine.linear"
    one, two = (bench.train(f"{line} trainer.epochs=1 trainer.devices={n}") for n in (1, 2))
    torch.testing.assert_close(one.checkpoint["model"], two.checkpoint["model"], rtol=0, atol=1e-2)


def test_own_models_on_tables_and_text(bench, toy_ptb):
    own = "optimizer=mpr+ trainer.epochs=20 model=custom model._target_=mine"
    assert bench.train(f"{own}.linear dataset=iris").summary["parameters"] == 15
    assert bench.train(f"{own}.bigram dataset=ptb").summary["test_perplexity"] < 1.1


def test_torchvision_model(bench):
    dark_and_light()
    line = f"{IMAGES} model=custom model._target_=torchvision.models.resnet18 optimizer=sgd"
    summary = bench.train(f"{line} trainer.epochs=1").summary
    assert (summary["model"], summary["parameters"]) == ("resnet18", 11_176_512 + 513 * 2)


@pytest.mark.parametrize(
    "line, advice",
    [
        ("optimizer=custom", "optimizer._target_ is required"),
        (f"{PLAIN} optimizer._target_=mine.Plian", "Did you mean Plain?"),
        (f"{PLAIN} optimizer._target_=mien.Plain", "no mien.py"),
        (f"{PLAIN} optimizer._target_=mine.py", "MODULE.CLASS"),
        (f"{PLAIN} +optimizer.momentum=1", "It accepts: lr, betas=(0.9, 0.99)"),
        (f"{PLAIN} optimizer.betas=1", "+optimizer.betas"),
        (f"{PLAIN} optimizer.lr=null", "needs optimizer.lr"),
        (f"{PLAIN} optimizer.lr=abc", "optimizer.lr=abc"),
        (f"{PLAIN} optimizer.weight_decay=0.1", "takes no weight_decay"),
        (f"{PLAIN} optimizer._target_=pytorch_optimizer.AdaBound +optimizer.gama=1", "gamma="),
        (f"{NET} +model.depth=3", "It accepts: width=4"),
        ("model=mine.Auxiliary optimizer=sgd", "gives tuple"),
        (f"{NET} +model.num_classes=11", "(2, 11)"),
    ],
)
def test_mistakes_get_one_line(bench, line, advice):
    assert advice in bench.refusal(f"train {line}")


@pytest.mark.parametrize("file, code", [("helper.py", "1 / 0"), ("mine.py", "import not_there")])
def test_errors_in_the_users_code_keep_their_traceback(bench, file, code):
    Path(file).write_text(code)
    result = bench(f"train {PLAIN}")
    assert result.status == 1 and f'{file}", line 1' in result.err


def test_annotations_may_name_what_only_a_type_checker_imports(bench, write_code):
    write_code(
        typed="import torch\n"
        "class Typed(torch.optim.SGD):\n"
        "    def __init__(self, params: ParamsT, lr: Rate = 0.1): super().__init__(params, lr)\n"
        "    def step(self, closure: Closure = None): super().step()\n"
    )
    assert bench.train("optimizer=typed.Typed trainer.epochs=3").summary["test_accuracy"] > 0.8


def test_a_new_version_of_a_package_makes_a_new_run(bench, write_code, monkeypatch):
    for release in "1.0", "1.0", "1.1":
        monkeypatch.setattr(fingerprint, "_installed", lambda module, _, v=release: [(module, v)])
        write_code()
        bench("train optimizer=torch.optim.NAdam trainer.epochs=1")
    assert len(runs_in()) == 2
