import itertools
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from scipy import stats
from support import ROOT, runs_in, wait_until

import bsbench
from bsbench.comparison.parse import parse_comparison
from bsbench.comparison.protocol import next_jobs
from bsbench.config.compose import Composer
from bsbench.errors import Failure, InputError
from bsbench.launch import executors
from bsbench.report import write

MINE = """
import os
import torch
from torch import nn
from torch.utils.data import TensorDataset

class Teacher:
    def __init__(self, wrong_test=False):
        self.wrong_test = wrong_test

    def datasets(self):
        return {"train": examples(3000, 1), "test": examples(200, 2, -1 if self.wrong_test else 1)}

    def model(self):
        return nn.Linear(16, 1)

    def loss(self, model, batch):
        return (model(batch[0]) - batch[1]).square().mean()

def examples(count, seed, sign=1):
    inputs = torch.randn(count, 17, generator=torch.Generator().manual_seed(seed))
    scaled = inputs[:, :16] @ torch.tril(torch.ones(16, 16)) / 4
    targets = 9 * (scaled[:, ::2] - scaled[:, 1::2]).sum(1, True) + inputs[:, 16:] / 10
    return TensorDataset(scaled, sign * targets)

class Twice(torch.optim.AdamW):
    \"""Takes a second step, on a batch of its own.\"""

    def __init__(self, model, lr=1e-3, betas=(0.9, 0.999), weight_decay=0.01):
        super().__init__(model.parameters(), lr, betas, weight_decay=weight_decay)
        self.model, self.data = model, examples(3000, 3)

    def step(self):
        super().step()
        self.zero_grad()
        Teacher().loss(self.model, self.data[torch.randint(3000, (16,))]).backward()
        super().step()

class Copy(torch.optim.AdamW):
    pass

class TooHigh(torch.optim.AdamW):
    def __init__(self, params, lr=0.1, **options):
        super().__init__(params, lr, **options)

class TooLow(torch.optim.AdamW):
    def __init__(self, params, lr=1e-5, **options):
        super().__init__(params, lr, **options)

class Plain(torch.optim.SGD):
    def __init__(self, params, lr, push=0.0):
        super().__init__(params, lr, momentum=push)

class Broken(Plain):
    def step(self):
        raise ZeroDivisionError("oops")

class Dies(Plain):
    def step(self):
        os._exit(3)

class Brittle(Plain):
    def step(self):
        assert self.defaults["lr"] < 0.5, "too much"
        super().step()

class Wolfe(torch.optim.SGD):
    def __init__(self, params, lr=0.1, c1=0.5):
        super().__init__(params, lr)

class Rateless(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight -= 0.1 * weight.grad
"""
HERE = "hydra/launcher=basic"
DIGITS = "dataset=digits model.hidden=[16] trainer.steps=20 trainer.eval_every=10"
TEACHER = "task=mine.Teacher trainer.batch_size=16 trainer.workers=0"


@pytest.fixture(autouse=True)
def own_files(write_code, monkeypatch, request):
    write_code(mine=MINE, other=MINE)
    if "report" not in request.node.name:
        monkeypatch.setattr(write, "_images", lambda plot: {})


@pytest.fixture
def compare(bench):
    def run(line, status=0, out="results/runs", launcher=HERE):
        run.result = bench(f"compare {line} {launcher} output_dir={out}")
        assert run.result.status == status, run.result
        return pd.read_csv(f"{out}/report/comparison.csv").set_index("optimizer")

    return run


def configs(purpose, optimizer):
    runs = [run for run in runs_in() if run.summary.get("purpose") == purpose]
    return [
        yaml.safe_load((run.path / "config.yaml").read_text())
        for run in sorted(runs, key=lambda run: run.summary["started"])
        if run.summary["optimizer"] == optimizer
    ]


def test_from_a_class_to_the_verdict_and_its_report(compare, bench):
    line = f"optimizer=mine.Plain,adamw,bsadam {DIGITS} compare.speedup=true range_test.steps=300"
    table = compare(line)
    assert "50 runs, and up to 10 more" in compare.result.err
    assert list(table.trials) == [8] * 3 and list(table.seeds) == [5] * 3
    assert re.search(r"Plain against tuned adamw: \w+ on 1 task; .*× its speed", compare.result.out)

    runs = [run.summary for run in runs_in()]
    trials, finals = ([run for run in runs if run["purpose"] == p] for p in ("trial", "final"))
    assert {run["seed"] for run in trials} == {0} and not any("test_loss" in r for r in trials)
    assert {run["val_rows"] for run in trials + finals} == {287}
    best = min((run for run in trials if run["optimizer"] == "bsadam"), key=lambda r: r["val_loss"])
    assert table.lr["bsadam"] == best["max_lr"] == pytest.approx(30 * best["min_lr"], rel=0.01)
    scores = pd.DataFrame(finals).pivot(index="seed", columns="optimizer", values="test_accuracy")
    interval = stats.ttest_rel(scores.Plain, scores.adamw).confidence_interval()
    assert list(scores.index) == [1, 2, 3, 4, 5]
    assert table["mean"]["Plain"] == pytest.approx(scores.Plain.mean())
    assert list(table.loc["Plain", "difference_low":"difference_high"]) == pytest.approx(interval)

    report = Path("results/runs/report")
    [found] = [run["max_lr"] for run in runs if run["purpose"] == "range test"]
    [bounds] = pd.read_csv(next(report.glob("tables/*-bounds.csv"))).iloc[:, 1:].to_numpy()
    assert list(bounds[[0, 1, 3]]) == pytest.approx([found, best["max_lr"], best["val_loss"]], 0.01)
    assert any(
        run.get("max_lr") == found and run["val_loss"] == pytest.approx(bounds[2], 1e-3)
        for run in trials
    )
    page = (report / "index.html").read_text()
    assert page.index("against tuned adamw") < page.index("<table") < page.index("<nav")
    assert page.count("<img") == 5 and "Holm" in page and "damaged" not in page
    assert (
        bench("report --out again").out.split("Report:")[0]
        == compare.result.out.split("Report:")[0]
    )
    assert Path("again/comparison.csv").read_bytes() == (report / "comparison.csv").read_bytes()


def test_only_what_is_new_is_run(compare):
    line = f"{DIGITS} compare.trials=5 compare.seeds=3"
    compare(f"optimizer=sgdm,adamw {line}")
    for more, news in [("", "16 skipped"), ("compare.seeds=4", "16 skipped, 2 finished")]:
        compare(f"optimizer=sgdm,adamw {line} {more}")
        assert sorted(re.findall(r"\d+ \w+", compare.result.err.splitlines()[-1])) == sorted(
            news.split(", ")
        )
    compare(f"optimizer=sgdm,adamw,adam {line}")
    assert len(runs_in()) == 18 + 8
    compare(f"optimizer=sgdm,adamw {line} compare.trials=6")
    assert len(configs("trial", "adamw")) == 6


def test_wrong_defaults_and_a_copy_end_where_adamw_does(compare):
    line = "suite=offline model=mlp compare.speedup=false compare.seeds=3"
    table = compare(f"optimizer=mine.TooHigh,mine.TooLow,mine.Copy,adamw {line}")
    assert (table.lr / table.lr["adamw"]).between(0.5, 2).all()
    assert table.verdict["Copy"] == "unclear" and table.betas["Copy"] == table.betas["adamw"]


def test_two_steps_in_one_are_twice_as_fast(compare):
    table = compare(f"optimizer=mine.Twice,adamw {TEACHER} trainer.steps=40 compare.speedup=true")
    assert 1.6 < table.speedup["Twice"] < 2.5 and table.verdict["Twice"] == "better"


def test_test_labels_change_no_choice(compare):
    line = f"optimizer=sgdm,adamw {TEACHER} trainer.steps=10 trainer.eval_every=10 compare.seeds=1"
    right, wrong = (compare(f"{line} +task.wrong_test={w}", out=f"x{w}") for w in ("false", "true"))
    pd.testing.assert_frame_equal(
        right.loc[:, :"mean"].iloc[:, :-1], wrong.loc[:, :"mean"].iloc[:, :-1]
    )
    assert (wrong["mean"] > 2 * right["mean"]).all()


def test_failures_cost_the_others_nothing(compare):
    line = f"{DIGITS} compare.seeds=3"
    alone = compare(f"optimizer=sgdm,adamw {line}", out="alone")
    names = "mine.Broken,mine.Dies,mine.Brittle,sgdm,adamw"
    table = compare(f"optimizer={names} {line}", status=1, launcher="")
    pd.testing.assert_frame_equal(
        table.loc[alone.index, "lr":"difference_high"], alone.loc[:, "lr":"difference_high"]
    )
    assert "oops" in table.note["Broken"] and "died" in table.note["Dies"]
    assert table.verdict["Broken"] == table.verdict["Dies"] == "unclear"
    assert table.lr["Brittle"] < 0.5 and table.bracketed["Brittle"]
    assert "crashed, which counts as diverging" in compare.result.out


def test_killed_it_gives_the_same_file(compare, bench):
    line = f"optimizer=sgdm,adamw {DIGITS} compare.speedup=true"
    compare(line, out="whole")
    process = bench.start(f"compare {line} output_dir=cut")
    wait_until(lambda: len(list(Path().glob("cut/*/summary.json"))) > 11)
    bench.children += process.children(recursive=True)
    process.kill()
    compare(line, out="cut")
    assert "skipped" in compare.result.err and "finished" in compare.result.err
    whole, cut = (Path(out, "report/comparison.csv").read_bytes() for out in ("whole", "cut"))
    assert whole == cut


def test_an_unbracketed_rate_cannot_lose(compare):
    table = compare(f"optimizer=mine.TooLow,sgdm {DIGITS} compare.trials=3 compare.seeds=3")
    assert table.verdict["TooLow"] == "unclear" and table.difference_high["TooLow"] < 0
    assert re.search(r"bsbench compare optimizer=mine.TooLow,sgdm .*trials=7\n", compare.result.out)


def test_who_gets_which_schedule_and_budget(compare):
    names = "mpr+,mine.Rateless,schedulefree.AdamWScheduleFree,sgd"
    line = "dataset=iris trainer.epochs=40 compare.trials=1 compare.seeds=1"
    table = compare(f"optimizer={names} {line}")
    assert list(table.trials) == [0, 0, 1, 1] and set(table.baseline) == {"sgd"}
    schedules = [configs("final", name)[0]["scheduler"] for name in table.index]
    assert [each and (each["name"], each["warmup_steps"]) for each in schedules] == [
        None,
        ("constant", 0),
        ("constant", 2),
        ("cosine", 2),
    ]
    [run] = [run for run in runs_in() if run.summary["optimizer"] == "mpr+"]
    assert list(run.metrics.gradient_passes.tail(2) >= 40) == [False, True]
    assert [run.summary[f"{split}_rows"] for split in ("train", "val", "test")] == [96, 24, 30]
    assert list(run.metrics.test_loss.notna()).index(True) == len(run.metrics) - 1


def test_no_bounds_is_bsadams_result(compare):
    line = "dataset=digits model.hidden=[64,64,64,64,64,64,64,64,64,64,64,64] trainer.steps=30"
    table = compare(f"optimizer=bsadam,adam {line} compare.trials=1 compare.seeds=1")
    assert table.seeds["bsadam"] == 1
    assert "no bounds that were tried made Bsadam learn" in compare.result.out


def test_own_suite_and_search_lists(compare, bench):
    for name, text in {
        "suite/own": "shared: trainer.steps=10 compare.seeds=1\ntasks:\n"
        "  =<b>_1: dataset=digits model.hidden=[8]\n  flowers: dataset=iris compare.tune_on=metric",
        "optimizer/pushy": "_target_: mine.Plain\nlr: 0.3\nsearch:\n  push: [0.0, 0.5, 0.7]",
    }.items():
        Path(f"my/{name}.yaml").parent.mkdir(parents=True)
        Path(f"my/{name}.yaml").write_text(text)
    bench("train optimizer=adam trainer.epochs=1")
    table = compare("-cd my suite=own optimizer=pushy,sgdm optimizer.momentum=0.8")
    assert list(table.task.unique()) == ["'=<b>_1", "flowers"] and "momentum" not in table
    assert table.push["pushy"].iat[0] > 0
    assert {config["optimizer"]["momentum"] for config in configs("trial", "sgdm")} == {0.8}
    report = Path("results/runs/report")
    assert "<b>_1" not in (report / "index.html").read_text()
    assert r"=\textless{}b" in (report / "tables/comparison-own.tex").read_text()
    assert list(pd.read_csv(report / "summary.csv").optimizer) == ["adam"]

    record = json.loads(Path("results/runs/comparison-own.json").read_text())
    final = next(run["run"] for run in record["runs"] if run["purpose"] == "final")
    Path("results/runs", final, "metrics.csv").unlink()
    assert "is missing or unfinished" in bench("report").out


QUICK = "compare.trials=1 compare.seeds=1"


def stored_files():
    return {path.name: path.read_bytes() for path in Path("results/runs/report/tables").iterdir()}


def test_an_ablation_or_another_budget_replaces_nothing(compare):
    main = f"optimizer=sgdm,adamw {DIGITS} {QUICK}"
    compare(f"{main} compare.seeds=2")
    before = stored_files()
    others = "compare.seeds=2 optimizer.momentum=0.5", "compare.seeds=2 trainer.steps=9", ""
    for other in (*others, "compare.name=mine", "compare.seeds=2 optimizer=adam,adamw", *others):
        compare(f"{main} {other}")
        assert stored_files().items() >= before.items()
    names = {path.stem.removeprefix("comparison-") for path in Path("results/runs").glob("*.json")}
    assert names == {"digits-mlp", "mine", *(f"digits-mlp-{n}" for n in (2, 3, 4))} | {
        "digits-mlp-5"
    }
    assert "momentum" not in bsbench.load_comparison(name="digits-mlp-2").table

    compare(f"{main} compare.seeds=3 optimizer=sgdm,adamw,sgd")  # all that it had, and more
    latest = bsbench.load_comparison()
    assert (latest.name, len(latest.table)) == ("digits-mlp", 3)
    with pytest.raises(InputError, match="Did you mean mine"):
        bsbench.load_comparison(name="mien")


def test_each_swept_task_names_its_own_files(compare):
    swept = "trainer.batch_size=16,128 model.hidden=[32],[128] trainer.steps=4"
    compare(f"optimizer=sgdm,adamw dataset=digits {swept} {QUICK}")
    files = stored_files()
    for size, width in itertools.product([16, 128], [32, 128]):
        name = f"comparison-digits-mlp-digits-mlp-trainer-batch-size-{size}-model-hidden-{width}"
        assert f"batch_size={size} model.hidden=[{width}]" in files[f"{name}.tex"].decode()


def test_an_interrupted_comparison_gets_no_verdict(compare, bench, monkeypatch):
    def interrupt(line):
        def run_or_stop(job, *rest):
            if job.config.seed == 5:
                raise KeyboardInterrupt
            return run_job(job, *rest)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(executors, "run_job", run_or_stop)
            bench(f"compare {line} {HERE}")
        return bench("report").out

    line, run_job = f"optimizer=sgd,adamw {DIGITS} compare.trials=1", executors.run_job
    out = interrupt(line)
    assert "unfinished" in out and "bsbench compare optimizer=sgd,adamw" in out
    assert not re.search("ahead|winner|accuracy", out)
    with pytest.raises(InputError, match="unfinished"):
        bsbench.load_comparison()

    next(Path("results/runs").glob("*.json")).unlink()  # as an earlier release left it
    assert "runs of a comparison  unfinished" in bench("report").out
    compare(line)
    assert "sgd against tuned adamw" in interrupt(f"{line} compare.trials=2")  # the first result


def test_an_argument_called_c1_is_not_conjugate_gradient(compare):
    compare(f"optimizer=mine.Wolfe,mpr+,adamw +optimizer.c1=0.1 {DIGITS} {QUICK}")
    methods = bsbench.load_comparison().methods
    assert "mpr+ had nothing to tune" in methods and "Wolfe had nothing" not in methods
    wolfe, _, adamw = bsbench.load_comparison().figure("losses").axes[0].lines
    assert list(wolfe.get_xdata()) == list(adamw.get_xdata()) == pytest.approx([10, 20])


def test_the_latest_final_runs_can_be_told_from_all_others(compare, write_code):
    line = f"optimizer=mine.Plain,adamw {DIGITS} compare.speedup=true compare.seeds=2"
    compare(f"{line} compare.trials=1")
    write_code(mine=MINE.replace("momentum=push", "momentum=push + 0.5"))
    table = compare(f"{line} compare.trials=3")
    runs = bsbench.load_runs()
    assert set(runs.role) == {"trial", "final", "budget"}
    finals = runs.query("latest and role == 'final'").groupby("optimizer").test_accuracy
    assert finals.size().to_dict() == {"Plain": 2, "adamw": 2}
    assert finals.mean().to_dict() == pytest.approx(table["mean"].to_dict())


def test_next_jobs_depends_on_the_runs_alone():
    spec = request_for(f"optimizer=sgdm,adamw {DIGITS} compare.trials=2 compare.seeds=2")
    sgdm, adamw = runs = list(next_jobs(spec, []).values())
    assert not next_jobs(spec, runs)  # both are under way

    def next_of_sgdm():
        return [(run.purpose, run.seed, run.point["lr"]) for run in next_jobs(spec, runs).values()]

    sgdm.summary = {"status": "finished", "val_loss": 1.0, "start_loss": 2.0}
    adamw.summary, adamw.failure = {}, Failure("crash", "")
    assert next_of_sgdm() == next_of_sgdm() == [("trial", 0, 0.316)]
    runs += next_jobs(spec, runs).values()
    runs[-1].summary, runs[-1].failure = {}, Failure("crash", "Out of memory, in other words")
    assert next_of_sgdm() == [("final", 1, 0.1), ("final", 2, 0.1)]
    runs[-1].failure = Failure("out of memory", "")
    assert not next_of_sgdm()


@pytest.mark.parametrize("loss, shares", [(4.5, set()), (np.inf, set()), (3.9, {4}), (6.1, {0.25})])
def test_far_budgets_are_run_only_where_they_can_tell_something(loss, shares):
    spec = request_for(
        f"optimizer=sgdm,adamw {DIGITS} {QUICK} compare.seeds=3 compare.speedup=true"
    )
    runs = []
    while jobs := next_jobs(spec, runs):
        for run in jobs.values():
            is_rival = (run.optimizer, run.purpose) == ("sgdm", "final")
            score = loss if is_rival else 5 - np.log2(run.share) + run.seed / 100
            run.summary = {"status": "finished", "val_loss": score}
            runs.append(run)
    assert {run.share for run in runs} == {0.5, 1, 2} | shares


def request_for(line):
    return parse_comparison(Composer(), line.split())


def test_tasks_names_and_baselines():
    request = request_for("optimizer=mine.Copy,other.Copy,adamw,sgd dataset=digits,iris")
    assert [task.name for task in request.tasks] == ["digits-mlp", "iris-mlp"]
    names = list(request.tasks[0].candidates)
    assert names == ["mine.Copy", "other.Copy", "adamw", "sgd"] and request.baseline == "adamw"
    assert request_for("optimizer=mine.Copy,adamw compare.baseline=Copy").baseline == "Copy"
    [task] = request_for("optimizer=sgd,adam suite=small model=cnn trainer.epochs=1").tasks
    trainer = task.candidates["sgd"].job.config.trainer
    assert (trainer.epochs, trainer.steps, trainer.eval_every) == (1, None, None)


@pytest.mark.parametrize("path", sorted(ROOT.glob("conf/suite/*")), ids=lambda path: path.stem)
def test_our_suites_compose(path):
    tasks = request_for(f"optimizer=bsadam,adamw suite={path.stem}").tasks
    assert len(tasks) > 1 and all(task.rules.speedup for task in tasks)


@pytest.mark.parametrize(
    "line, advice",
    [
        ("optimizer=adamw", "two or more"),
        ("suite=smal", "Did you mean small"),
        ("suite=offline model=cnn", "no task with model=cnn"),
        ("compare.trails=3", "Did you mean compare.trials"),
        ("compare.seeds=0", "compare.seeds=0 is not valid"),
        ("compare.name=../up", "at most 40 letters"),
        ("compare.baseline=muon", "is not listed"),
        ("seed=1,2", "compare.seeds"),
        ("optimizer.lr=0.1,1", "tuned for you"),
        ("optimizer.mometum=0.5", "Did you mean optimizer.momentum"),
        ("+optimizer.x=1", "None of these optimizers takes"),
        ("dataset=iris dataset.folds=3", "fixed fifth"),
        ("optimizer=mine.Plane,adamw", "Did you mean Plain"),
        ("optimizer=mine.Plain,adamw +optimizer.search.pusg=[1,2]", "takes no optimizer.pusg"),
        ("optimizer.search.momentum=[0.5,2]", "optimizer.momentum=2"),
    ],
)
def test_mistakes_get_one_line_before_any_run(bench, line, advice):
    assert advice in bench.refusal(f"compare optimizer=sgdm,adamw {line}")
    assert not runs_in()
