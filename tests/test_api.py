import subprocess
import sys
from functools import partial
from pathlib import Path

import nbformat
import pandas as pd
import pytest
import torch
from nbclient import NotebookClient
from support import blocks, runs_in

import bsbench
from bsbench import caches
from bsbench.custom.notebook import defined, dotted_name
from bsbench.errors import InputError, RunError

SIGNUM, SINE = (blocks(page, "python")[0] for page in ("compare-your-optimizer.md", "own-task.md"))
SHORT = ["trainer.steps=20", "trainer.eval_every=10"]
CALLS = f"""
import bsbench
overrides = [*{SHORT}, "compare.trials=3", "compare.seeds=1"]
result = bsbench.compare([Signum, "adamw"], task=Sine, overrides=overrides, output_dir="my runs")
"""


def run_notebook(cells):
    book = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    return NotebookClient(book, timeout=300, kernel_name="python3").execute().cells


def test_in_a_real_notebook():
    edited = SIGNUM.replace("mean.sign()", "mean.sign() / 2")
    train = f"bsbench.train(Signum, task=Sine, overrides={SHORT}, output_dir='one')"
    cells = [
        *(SIGNUM, SINE, CALLS + "result", "result.figure('curves')"),
        f"first = {train}",
        edited,
        f"second = {train}\nassert second.test_mae != first.test_mae",
        "assert bsbench.load_model(second.folder)(torch.ones(1, 1)).shape == (1, 1)",
    ]
    table, figure = (cell.outputs[-1].data for cell in run_notebook(cells)[2:4])
    assert "<table" in table["text/html"] and "Signum against tuned adamw" in table["text/html"]
    assert len(figure["image/png"]) > 10_000
    assert sorted(bsbench.load_runs("one").latest) == [False, True]

    restarted = [SINE, SIGNUM, CALLS + "assert len(result.table) == 2"]
    before = len(bsbench.load_runs("my runs"))
    assert f"Runs: {before} skipped." in str(run_notebook(restarted)[2].outputs)
    stored = pd.read_csv("my runs/report/comparison.csv")
    pd.testing.assert_frame_equal(bsbench.load_comparison("my runs").table, stored)


def test_a_script_needs_no_main_guard():
    call = f"import bsbench\nprint('once')\nprint(bsbench.train(Signum, overrides={SHORT}).status)"
    Path("script.py").write_text(f"{SIGNUM}\n{call}")
    assert subprocess.check_output([sys.executable, "script.py"], text=True) == "once\nfinished\n"


def test_a_class_from_a_module_is_the_command_s_run(bench):
    threads, state = torch.get_num_threads(), torch.get_rng_state()
    row = bsbench.train(torch.optim.NAdam, overrides=SHORT)
    assert (torch.get_num_threads(), torch.get_rng_state().tolist()) == (threads, state.tolist())
    assert "Skipped" in bench(f"train optimizer=torch.optim.NAdam {' '.join(SHORT)}").out
    assert row.test_accuracy == runs_in()[0].summary["test_accuracy"] and row.latest


def test_a_notebook_s_task_reaches_ranks_and_loading_workers(capfd):
    names = {"__name__": "__main__"}
    exec(SINE, names)
    overrides = [*SHORT, "trainer.devices=2", "trainer.workers=1"]
    assert bsbench.train("adam", names["Sine"], overrides).world_size == 2
    assert "could not build" not in capfd.readouterr().err


def digest(code, name="Signum"):
    caches.clear()
    names = {"__name__": "__main__"}
    exec(code, names)
    return defined[dotted_name(names[name])].digest


HELPED = (
    SIGNUM.replace("mean.sign()", "helper(mean)")
    + """
import numpy
SCALES, TABLE, KINDS = torch.ones(2), numpy.ones(2), {"a", "b"}
def helper(mean):
    return [mean * SCALES[0] * TABLE[0] for _ in KINDS][0]
"""
)


@pytest.mark.parametrize(
    "old, new",
    [
        ("beta=0.9", "beta=0.8"),
        ("w -= group", "w += group"),
        ("mean * SCALES", "mean / SCALES"),
        ("torch.ones(2)", "torch.zeros(2)"),
        ("numpy.ones(2)", "numpy.zeros(2)"),
        ('"b"}', '"c"}'),
        ("    @torch.no_grad()\n", ""),
    ],
)
def test_whatever_a_notebook_s_class_uses_is_part_of_its_identity(old, new):
    assert digest(HELPED) != digest(HELPED.replace(old, new))


@pytest.mark.parametrize(
    "more", ["# a comment\n\n", "state = other = 3", "Signum(torch.nn.Linear(1, 1).parameters())"]
)
def test_what_it_does_not_use_is_not(more):
    assert digest(HELPED) == digest(f"\n\n{HELPED}\n{more}")


def test_mistakes_and_failures_are_exceptions():
    def broken(params, lr=0.1):
        raise ZeroDivisionError("oops")

    with pytest.raises(RunError, match="ZeroDivisionError: oops"):
        bsbench.train(broken, overrides=SHORT)
    with Path("open.txt").open("w") as file:
        calls = {
            "two or more": partial(bsbench.compare, "adamw,sgdm"),
            "must be a list": partial(bsbench.train, overrides="seed=1"),
            "once for each": partial(bsbench.train, overrides=["seed=1,2"]),
            "made with def": partial(bsbench.train, lambda params: None),
            "Rename one": partial(bsbench.compare, [partial(broken, lr=1), partial(broken, lr=2)]),
            "another process": partial(bsbench.train, partial(broken, lr=file)),
        }
        for advice, call in calls.items():
            with pytest.raises(InputError, match=advice):
                call()
