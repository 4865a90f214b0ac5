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
from bsbench.launch import executor

MINE = """
import os
import torch
from torch import nn
from torch.utils.data import TensorDataset

class Teacher:
    def __init__(self, wrong_test=False):
        self.wrong_test = wrong_test

    def datasets(self):
        return {"train": examples(300, 1), "test": examples(60, 2, -1 if self.wrong_test else 1)}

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

class Knob(torch.optim.AdamW):
    def __init__(self, params, tau, lr=1e-3, betas=(0.9, 0.999), cautious=False, rho=0.5):
        super().__init__(params, lr, betas, eps=tau)

class Tiny(Teacher):
    def metrics(self, model, batch):
        return {"error": 1e-6 * self.loss(model, batch)}

class NotANumber(Teacher):
    def metrics(self, model, batch):
        return {"error": float("nan")}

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
        assert self.defaults["lr"] < 5e-4, "too much"
        super().step()

class Wolfe(torch.optim.SGD):
    def __init__(self, params, lr=0.1, c1=0.5):
        super().__init__(params, lr)

class Climbs(Plain):
    def step(self):
        self.param_groups[0]["params"][0].data /= 0

class Rateless(torch.optim.Optimizer):
    rate = 0.1

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight -= self.rate * weight.grad

class Hidden(Rateless):
    rate = 1e-9
"""
HERE = "hydra/launcher=basic"
DIGITS = "dataset=digits model.hidden=[16] trainer.steps=20 trainer.eval_every=10"
TEACHER = "task=mine.Teacher trainer.batch_size=16 trainer.workers=0"


@pytest.fixture(autouse=True)
def own_files(write_code):
    write_code(mine=MINE, other=MINE)


@pytest.fixture
def compare(bench):
    def run(line, status=0, out="results/runs", launcher=HERE):
        run.result = bench(f"compare {line} {launcher} output_dir={out}")
        assert run.result.status == status, run.result
        return pd.read_csv(f"{out}/report/comparison.csv").set_index("optimizer")

    return run


def configs(purpose, optimizer):
    runs = [run for run in all_runs() if run.summary.get("purpose") == purpose]
    return [
        yaml.safe_load((run.path / "config.yaml").read_text())
        for run in sorted(runs, key=lambda run: run.summary["started"])
        if run.summary["optimizer"] == optimizer
    ]


def all_runs():
    return runs_in() + runs_in("results/runs/trials")


def test_from_a_class_to_the_verdict_and_its_figures(compare, bench):
    line = "compare.speedup=true compare.trials=6 compare.seeds=4"
    table = compare(f"optimizer=mine.Plain,adamw,bsadam {DIGITS} {line}")
    said = int(re.search(r"about (\d+) runs", compare.result.err)[1])
    assert len(all_runs()) == pytest.approx(said, rel=0.25)
    assert list(table.trials) == [6] * 3 and list(table.seeds) == [4] * 3
    assert re.search(
        r"Plain against tuned adamw: \w+ on 1 task; .*× in seconds", compare.result.out
    )

    finals = pd.DataFrame(run.summary for run in runs_in())
    others = pd.DataFrame(run.summary for run in runs_in("results/runs/trials"))
    trials = others.query("purpose == 'trial'")
    assert set(finals.purpose) == {"final"} and "test_loss" not in others
    assert not set(trials.seed) & set(finals.seed) and trials.seed.nunique() == 4 * (1 + 3)
    assert {*others.val_rows, *finals.val_rows} == {287}
    assert len(list(Path("results/runs").rglob("*.pt"))) == len(finals) == 12
    assert len(bench("runs").out.splitlines()) == 12 + 4
    assert not any(config["range_test"] for config in configs("trial", "bsadam"))
    assert len({config["optimizer"]["lr"] for config in configs("trial", "bsadam")}) > 9
    assert len({config["optimizer"]["weight_decay"] for config in configs("trial", "adamw")}) > 9
    assert trials.query("step == 40").groupby("seed").size().min() >= 3  # bracketed again

    scores = finals.pivot(index="seed", columns="optimizer", values="test_accuracy")
    interval = stats.ttest_rel(scores.Plain, scores.adamw).confidence_interval()
    assert list(scores.index) == [1, 2, 3, 4]
    assert table["mean"]["Plain"] == pytest.approx(scores.Plain.mean())
    assert list(table.loc["Plain", "difference_low":"difference_high"]) == pytest.approx(interval)

    report = Path("results/runs/report")
    choices = pd.read_csv(report / "choices.csv").query("optimizer == 'bsadam'")
    ours = finals.query("optimizer == 'bsadam'").sort_values("seed")
    assert list(choices.lr) == list(ours.max_lr) == pytest.approx(list(30 * ours.min_lr), rel=0.01)
    assert list(choices.test_score) == pytest.approx(list(ours.test_accuracy))
    assert choices.lr.nunique() == 4 and table.lr["bsadam"] == pytest.approx(choices.lr.median())
    page = (report / "index.html").read_text()
    assert page.index("<table") < page.index("against tuned adamw") < page.index("<nav")
    assert page.count("<img") == 5 and "damaged" not in page and "own schedule" not in page
    again = bench("report --out again").out
    assert again.split("Report:")[0] == compare.result.out.split("Report:")[0]
    assert Path("again/comparison.csv").read_bytes() == (report / "comparison.csv").read_bytes()


def test_only_what_is_new_is_run(compare):
    def new_runs(more):
        compare(f"optimizer=sgdm,adamw {DIGITS} compare.trials=4 compare.seeds=1 {more}")
        return sum(map(int, re.findall(r"(\d+) (?:finished|diverged)", compare.result.err)))

    assert new_runs("") == len(all_runs()) and new_runs("") == 0
    assert 2 * (4 + 1) <= new_runs("compare.seeds=2") <= 2 * (4 + 2)
    assert 2 <= new_runs("compare.trials=5") <= 4
    assert new_runs("optimizer=sgdm,adamw,adam") == len(configs("trial", "adam")) + 1


def test_two_steps_in_one_are_twice_as_fast(compare):
    line = "trainer.steps=30 trainer.eval_every=30 compare.speedup=true compare.trials=3"
    table = compare(f"optimizer=mine.Twice,adamw {TEACHER} {line}")
    assert 1 < table.speedup_low["Twice"] < 2 < table.speedup_high["Twice"]


def test_seconds_are_timed_side_by_side_and_not_read_from_the_runs(compare):
    line = f"optimizer=adam,adamw {DIGITS} compare.speedup=true compare.trials=0 optimizer.lr=0.01"
    compare(line)
    for run in runs_in()[:5]:  # as if Adam's runs had shared their core with nine others
        (run.path / "summary.json").write_text(json.dumps(run.summary | {"total_seconds": 9.0}))
        log = pd.read_csv(run.path / "metrics.csv")
        log.assign(seconds=4.5).to_csv(run.path / "metrics.csv", index=False)
    compare(line)
    assert 0.4 < bsbench.load_comparison().tasks[0].row("adam").in_seconds.value < 2.5


def test_without_trials_they_run_as_they_come(compare):
    table = compare(
        f"optimizer=bsadam,sgdm {DIGITS} compare.trials=0 compare.seeds=1 range_test.steps=300"
    )
    assert list(table.trials) == [0, 0] and len(all_runs()) == 2
    assert configs("final", "sgdm")[0]["optimizer"]["lr"] == 0.1
    methods = bsbench.load_comparison().methods
    assert "Nothing was tuned" in methods and "a range test found the bounds of Bsadam" in methods
    assert (
        not re.search("bracket|Gaussian|search|speed-up", methods)
        and "tuned" not in compare.result.out
    )


def test_automatic_bounds_and_a_full_batch_method_are_timed_too(compare):
    compare(
        f"optimizer=bsadam,mpr+,adamw {DIGITS} {QUICK} range_test.steps=300 compare.speedup=true"
    )
    timings = bsbench.load_comparison().tasks[0].record.timings
    assert timings.keys() == {"bsadam", "mpr+", "adamw"} and min(map(min, timings.values())) > 0


def test_an_optimizer_whose_rate_cannot_be_tuned_cannot_lose(compare):
    table = compare(f"optimizer=mine.Hidden,adamw {DIGITS} compare.trials=3 compare.seeds=3")
    assert table.verdict["Hidden"] == "unclear" and table.difference_high["Hidden"] < 0
    assert "not found, so there is no verdict. Give it an argument lr" in compare.result.out


def test_ranges_variants_and_what_was_left_untuned(compare):
    tau = "'+optimizer.tau=tag(log,interval(1e-9,1e-3))'"
    more = "+optimizer.cautious=true,false 'optimizer.eps=interval(1e-8,2e-8)' compare.trials=5"
    table = compare(f"optimizer=mine.Knob,adamw {DIGITS} {tau} {more} compare.seeds=1")
    assert list(table.index) == ["Knob cautious=true", "Knob cautious=false", "adamw"]
    tried = pd.DataFrame(config["optimizer"] for config in configs("trial", "Knob"))
    assert set(tried.cautious) == {True, False} and tried.tau.between(1e-9, 1e-3).all()
    assert tried.tau.nunique() == tried.betas.astype(str).nunique() == 3 and 1e-6 in set(tried.tau)
    assert 1e-8 <= table.eps["adamw"] <= 2e-8
    assert "not tuned: rho of Knob cautious=true; rho of Knob cautious=false." in compare.result.out
    assert "tau (1e-09 to 0.001)" in bsbench.load_comparison().methods


def test_the_methods_name_only_what_was_searched(compare):
    compare(f"optimizer=sgdm,adamw {DIGITS} compare.trials=3 compare.seeds=1")
    methods = bsbench.load_comparison().methods
    assert "search of 3 trials" in methods and not re.search("Gaussian|weight_decay|Holm", methods)


def test_a_tiny_metric_is_judged_like_a_large_one_and_nan_is_named(compare):
    line = "optimizer=sgd,adamw trainer.steps=9 trainer.eval_every=9 compare.trials=0"
    large, tiny = (compare(f"{line} task=mine.{task}") for task in ("Teacher", "Tiny"))
    assert tiny.verdict["sgd"] == large.verdict["sgd"] == "better"
    assert tiny.p_value["sgd"] == pytest.approx(large.p_value["sgd"], rel=1e-3)
    for more in "compare.seeds=1", "compare.seeds=1 compare.trials=3 compare.tune_on=metric":
        table = compare(f"{line} task=mine.NotANumber {more}", status=1)
        assert table.note.str.contains("not a number").all()


def test_test_labels_change_no_choice(compare):
    line = f"optimizer=sgdm,adamw {TEACHER} trainer.steps=10 trainer.eval_every=10 compare.seeds=1"
    line += " compare.trials=5"
    right, wrong = (compare(f"{line} +task.wrong_test={w}", out=f"x{w}") for w in ("false", "true"))
    pd.testing.assert_frame_equal(
        right.loc[:, :"mean"].iloc[:, :-1], wrong.loc[:, :"mean"].iloc[:, :-1]
    )
    assert (wrong["mean"] > 2 * right["mean"]).all()


def test_failures_cost_the_others_nothing(compare):
    line = f"{DIGITS} compare.seeds=3 compare.trials=3"
    alone = compare(f"optimizer=sgdm,adamw {line}", out="alone")
    names = "mine.Broken,mine.Climbs,mine.Dies,mine.Brittle,sgdm,adamw"
    table = compare(f"optimizer={names} {line}", status=1, launcher="")
    columns = ["lr", "mean", "ci_low", "difference", "verdict", "p_value"]
    pd.testing.assert_frame_equal(table.loc[alone.index, columns], alone[columns])
    assert (
        table.note["Climbs"] == "its trials all diverged" and "Traceback" not in compare.result.err
    )
    assert "oops (mine.py, line" in table.note["Broken"] and "status 3" in table.note["Dies"]
    assert table.verdict["Broken"] == table.verdict["Dies"] == "unclear"
    assert table.lr["Brittle"] < 5e-4 and table.bracketed["Brittle"]
    assert "crashed, which counts as diverging" in compare.result.out


def test_killed_it_gives_the_same_file(compare, bench):
    line = f"optimizer=sgdm,adamw {DIGITS} compare.speedup=true compare.trials=5 compare.seeds=2"
    compare(line, out="whole")
    process = bench.start(f"compare {line} output_dir=cut")
    wait_until(lambda: len(list(Path().glob("cut/trials/*/summary.json"))) > 21)
    bench.children += process.children(recursive=True)
    process.kill()
    compare(line, out="cut")
    assert "skipped" in compare.result.err and "finished" in compare.result.err
    whole, cut = (Path(out, "report/comparison.csv").read_bytes() for out in ("whole", "cut"))
    assert whole == cut


def test_who_gets_which_schedule_and_budget(compare):
    names = "mpr+,mine.Rateless,schedulefree.AdamWScheduleFree,sgd"
    line = "dataset=iris trainer.epochs=40 compare.trials=1 compare.seeds=1"
    table = compare(f"optimizer={names} {line}")
    assert list(table.trials) == [0, 0, 3, 3] and set(table.baseline) == {"sgd"}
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
    table = compare(f"optimizer=bsadam,adam {line} {QUICK}")
    assert table.diverged["bsadam"] == 1
    assert "no bounds that were tried made Bsadam learn" in compare.result.out


def test_own_suite_and_search_lists(compare, bench):
    for name, text in {
        "suite/own": "shared: trainer.steps=10 compare.seeds=1\ntasks:\n"
        "  =<b>_1: dataset=digits model.hidden=[8]\n"
        "  flowers: dataset=iris compare.tune_on=metric seed=1",
        "optimizer/pushy": "_target_: mine.Plain\nlr: 0.3\nsearch:\n  push: [0.0, 0.5, 0.7]",
    }.items():
        Path(f"my/{name}.yaml").parent.mkdir(parents=True)
        Path(f"my/{name}.yaml").write_text(text)
    bench("train optimizer=adam trainer.epochs=1")
    table = compare("-cd my suite=own optimizer=pushy,sgdm optimizer.momentum=0.8")
    assert list(table.task.unique()) == ["'=<b>_1", "flowers"] and "momentum" not in table
    assert {config["optimizer"]["push"] for config in configs("trial", "pushy")} == {0, 0.5, 0.7}
    seeds = [{config["seed"] for config in configs(kind, "sgdm")} for kind in ("final", "trial")]
    assert seeds[0] == {1, 2} and not seeds[0] & seeds[1]
    assert {config["optimizer"]["momentum"] for config in configs("trial", "sgdm")} == {0.8}
    report = Path("results/runs/report")
    assert "<b>_1" not in (report / "index.html").read_text()
    assert r"=\textless{}b" in (report / "tables/comparison-own.tex").read_text()
    assert list(pd.read_csv(report / "summary.csv").optimizer) == ["adam"]

    record = json.loads(Path("results/runs/comparison-own.json").read_text())
    final = next(run["run"] for run in record["runs"] if run["purpose"] == "final")
    Path("results/runs", final, "metrics.csv").unlink()
    assert "is missing or unfinished" in bench("report").out


QUICK = "compare.trials=0 compare.seeds=1"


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
    assert "optimizer.momentum=0.5" in bsbench.load_comparison(name="digits-mlp-2").record.command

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
            patch.setattr(executor, "run_job", run_or_stop)
            bench(f"compare {line} {HERE}")
        return bench("report").out

    line, run_job = f"optimizer=sgd,adamw {DIGITS} compare.trials=0", executor.run_job
    out = interrupt(line)
    assert "unfinished" in out and "bsbench compare optimizer=sgd,adamw" in out
    assert not re.search("ahead|winner|accuracy", out)
    with pytest.raises(InputError, match="unfinished"):
        bsbench.load_comparison()

    next(Path("results/runs").glob("*.json")).unlink()  # as an earlier release left it
    assert "runs of a comparison  unfinished" in bench("report").out
    compare(line)
    assert "sgd against adamw" in interrupt(f"{line} compare.seeds=6")  # the first result


def test_an_argument_called_c1_is_not_conjugate_gradient(compare):
    compare(f"optimizer=mine.Wolfe,mpr+,adamw +optimizer.c1=0.1 {DIGITS} {QUICK}")
    methods = bsbench.load_comparison().methods
    assert "MPR+ had nothing to tune" in methods and "Wolfe had nothing" not in methods
    wolfe, _, adamw = bsbench.load_comparison().figure("losses").axes[0].lines
    assert list(wolfe.get_xdata()) == list(adamw.get_xdata()) == pytest.approx([10, 20])


def test_the_latest_final_runs_can_be_told_from_all_others(compare, write_code):
    line = f"optimizer=mine.Plain,adamw {DIGITS} compare.speedup=true compare.seeds=2"
    compare(f"{line} compare.trials=3")
    write_code(mine=MINE.replace("momentum=push", "momentum=push + 0.5"))
    table = compare(f"{line} compare.trials=4")
    runs = bsbench.load_runs()
    assert set(runs.role) == {"trial", "final", "budget"}
    finals = runs.query("latest and role == 'final'").groupby("optimizer").test_accuracy
    assert finals.size().to_dict() == {"Plain": 2, "adamw": 2}
    assert finals.mean().to_dict() == pytest.approx(table["mean"].to_dict())


def played(line, loss):
    """Return a comparison's runs, with invented scores."""
    spec, runs = request_for(f"optimizer=sgdm,adamw {DIGITS} {line}"), []
    while jobs := next_jobs(spec, runs):
        assert [*next_jobs(spec, runs).values()] == [*jobs.values()]  # it keeps no state
        runs += jobs.values()
        assert not next_jobs(spec, runs)  # they are under way
        for run in jobs.values():
            run.summary = {"status": "finished", "val_loss": loss(run), "start_loss": 99}
    return runs


def test_only_a_crash_is_a_score_whatever_its_wording():
    def ends_with(failure):
        def loss(run):
            run.failure = failure if run.point["lr"] > 0.5 else None
            return None if run.failure else 9 - np.log10(run.point["lr"])

        return {run.purpose for run in played("compare.trials=3 compare.seeds=1", loss)}

    assert ends_with(Failure("crash", "Out of memory, in other words")) == {"trial", "final"}
    assert ends_with(Failure("out of memory", "")) == {"trial"}


@pytest.mark.parametrize("end, shares", [(4.5, set()), (None, set()), (3.9, {4}), (6.1, {0.25})])
def test_far_budgets_are_run_only_where_they_can_tell_something(end, shares):
    def loss(run):
        return end if run.optimizer == "sgdm" else 5 - np.log2(run.share)

    runs = played("compare.trials=0 compare.seeds=3 compare.speedup=true", loss)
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
        ("compare.seeds=1000000000", "less than or equal to 1000"),
        ("compare.trials=1000000000", "less than or equal to 1000"),
        ("'optimizer.lr=interval(0.1,1)'", "tuned without one"),
        ("'optimizer.momentum=interval(0.5,1.5)'", "optimizer.momentum=1"),
        ("'optimizer.eps=tag(log,interval(0,1))'", "no range for eps"),
        ("'+optimizer.x=interval(0,1)'", "None of these optimizers takes"),
        ("optimizer.search.momentum=high", "must be a list"),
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
