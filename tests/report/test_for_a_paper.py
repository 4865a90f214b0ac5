import re
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest

import bsbench
from bsbench.report.proper_names import proper
from bsbench.report.scaling import scalings
from bsbench.report.tuning_figures import searched_settings

REPORT = Path("results/runs/report")
TASK = "dataset=digits trainer.steps=10 trainer.eval_every=5 hydra/launcher=basic"
PAPER = r"""\documentclass[twocolumn]{article}\usepackage{booktabs}\begin{document}
\input{tables/NAME-leaderboard}\input{tables/NAME}\input{tables/NAME-methods}
\begin{table*}\caption{Mine}\input{tables/NAME}\end{table*}\end{document}"""


def compare(bench, line):
    assert bench(f"compare {TASK} {line}").status == 0
    return bsbench.load_comparison()


def test_the_leaderboard_and_the_three_files(bench):
    line = "optimizer=sgd,adamw model.hidden=[2000] trainer.batch_size=4 compare.seeds=3"
    plain = compare(bench, f"{line} compare.trials=0 compare.name=plain").table
    result = compare(bench, f"{line} compare.trials=3 compare.untuned=true compare.name=x")
    assert list(result.table.untuned_mean) == list(plain["mean"])
    runs = bsbench.load_runs()
    assert len(runs.query("role == 'final'")) == 2 * 6 and runs.latest.all()

    board = pd.read_csv(REPORT / "tables/comparison-x-leaderboard.csv").set_index("Optimizer")
    assert list(board.index) == list(result.table.sort_values("mean").optimizer[::-1])
    untuned = runs.query("role == 'untuned' and optimizer == 'sgd'").test_loss.mean()
    tuned = runs[runs.run.isin(result.choices.query("optimizer == 'adamw'").run)].test_loss.mean()
    assert float(board["Untuned loss"]["sgd"][:-1]) == pytest.approx(untuned / tuned, rel=0.01)

    # AdamW keeps two more copies of the weights. Each has the weights and their gradients.
    peaks, weights = result.tasks[0].record.peak_bytes, 4 * (65 * 2000 + 2001 * 10)
    assert peaks["adamw"] - peaks["sgd"] == pytest.approx(2 * weights, rel=0.1)
    assert 2 * weights < peaks["sgd"] < 3 * weights

    page = (REPORT / "index.html").read_text()
    assert page.index("Leaderboard") < page.index("<table") < page.index("against tuned adamw")
    assert len(re.findall(r"tables/comparison-x\S*\.tex", page)) == 3
    assert len(list(REPORT.glob("tables/comparison-x*"))) == 3 + 3 + 3 + 2 + 3
    cell = pd.read_csv(REPORT / "tables/comparison-x-untuned.csv").sgd[0]
    assert cell.startswith(f"{100 * plain['mean'][0]:.2f} ±")
    [caption] = re.findall(r"\\caption.*", (REPORT / "tables/comparison-x.tex").read_text())
    assert (
        "10 steps at batch size 4" in caption
        and r"$\bigtriangleup$ is better than AdamW" in caption
    )
    if shutil.which("pdflatex"):
        (REPORT / "paper.tex").write_text(PAPER.replace("NAME", "comparison-x"))
        command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper"]
        subprocess.run(command, cwd=REPORT, check=True, capture_output=True)
        assert (REPORT / "paper.aux").read_text().count(
            "numberline"
        ) == 3  # no float within a float


def test_figures_of_scaling_and_sensitivity_come_as_panels_with_their_data(bench, monkeypatch):
    monkeypatch.setattr("bsbench.report.write.MAX_FIGURES", 1)
    line = "optimizer=sgdm,adamw model.hidden=[8,8],[32,32] compare.seeds=1 compare.trials=6"
    result = compare(bench, line)
    [folder] = REPORT.glob("panels/*")
    rates = pd.read_csv(folder / "best-learning-rate-by-model-hidden.csv").query("series == 'SGDM'")
    ours = result.table.query("optimizer == 'sgdm'")
    assert list(rates["model.hidden"]) == [8, 32] and list(rates["best learning rate"]) == list(
        ours.lr
    )
    [gains] = map(pd.read_csv, folder.glob("gain-*.csv"))
    assert list(gains.iloc[:, 2]) == pytest.approx(list(100 * ours.difference))
    for panel in folder.glob("*.pdf"):
        assert re.search(rb"/MediaBox \[ 0 0 234 ", panel.read_bytes())  # 3.25 inches

    settings = searched_settings(result.tasks[0])
    assert {name: list(each) for name, each in settings.items()} == {
        "1 − β1, or 1 − momentum": ["sgdm", "adamw"],
        "weight decay": ["sgdm", "adamw"],
        "1 − β2": ["adamw"],
    }
    assert [axes.get_xlabel() for axes in result.figure("sensitivity").axes] == list(settings)


def test_which_tasks_differ_in_one_number(bench):
    Path("mine/suite").mkdir(parents=True)
    Path("mine/suite/s.yaml").write_text(
        "shared: dataset=digits model.hidden=[8] trainer.steps=4 trainer.batch_size=8\ntasks:\n"
        "  a: seed=0\n"
        "  as-many-examples: trainer.steps=2 trainer.batch_size=16\n"
        "  longer: trainer.steps=12\n"
        "  deeper: model.hidden=[9,9]\n"
    )
    line = "compare -cd mine suite=s optimizer=sgd,adamw compare.trials=0 compare.seeds=1"
    assert bench(f"{line} hydra/launcher=basic").status == 0
    found = scalings(bsbench.load_comparison().tasks)
    assert {each.key: {n: task.title for n, task in each.tasks.items()} for each in found} == {
        "trainer.steps": {4: "a", 12: "longer"},
        "trainer.batch_size": {8: "a", 16: "as-many-examples"},
    }


def test_only_our_own_names_are_respelt():
    labels = "adamw", "mpr+ (c2=0.1)", "adamw-mine", "custom-adam", "Knob base=adam"
    assert list(map(proper, labels)) == ["AdamW", "MPR+ (c2=0.1)", *labels[2:]]
