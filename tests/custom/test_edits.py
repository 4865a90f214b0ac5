"""An edit redoes what it can have changed, and nothing else."""

import json
import os
from pathlib import Path

import pandas as pd
import pytest
from support import jobs_of, runs_in, task_of

from bsbench.custom import fingerprint, lazy_files
from bsbench.runs.identity import run_name

MINE = """
import torch
from torch import nn
import helper

SCALE = 1.0
DAMPING = 0.5

def noise(x):
    return x + 0.1 * torch.randn_like(x)

class Line:
    def datasets(self):
        x = torch.randn(60, 2)
        data = torch.utils.data.TensorDataset(x, noise(SCALE * x.sum(1, keepdim=True)))
        return dict.fromkeys(["train", "val", "test"], data)

    def model(self):
        return helper.network().eval()

    def loss(self, model, batch):
        return (model(batch[0]) - batch[1]).square().mean()

class Damped(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight -= DAMPING * self.param_groups[0]["lr"] * weight.grad
"""
HELPER = "import torch\ndef network(): return torch.nn.Linear(2, 1)\ndef unused(): return 1\n"
FILES = """
import numpy, torch

class Pictures(torch.utils.data.Dataset):
    def __init__(self, unseen):
        self.folder, self.unseen = "pictures", unseen

    def __len__(self):
        return 30

    def __getitem__(self, index):
        if self.unseen:  # as a library in C would
            return torch.from_file(f"pictures/{index % 3}/{index}.bin", size=1, dtype=torch.uint8)
        return torch.tensor(list(open(f"pictures/{index % 3}/{index}.bin", "rb").read()))

class Lazy:
    model = loss = print

    def __init__(self, unseen):
        self.unseen = unseen

    def datasets(self):
        return dict.fromkeys(["train", "test"], Pictures(self.unseen))
"""


def codes():
    names = {"task": "mine.Line", "optimizer": "mine.Damped"}
    return {g: fingerprint.code_facts(g, [name], [])[f"{g}_code"] for g, name in names.items()}


@pytest.mark.parametrize(
    "old, new, changed",
    [
        ("DAMPING = 0.5", "DAMPING = 0.6", {"optimizer"}),
        ("weight -=", "weight +=", {"optimizer"}),
        ("SCALE = 1.0", "SCALE = 2.0", {"task"}),
        ("0.1 *", "0.2 *", {"task"}),
        ("Linear(2, 1)", "Linear(2, 1, bias=False)", {"task"}),
        ("return 1", "return 2", set()),
        ("SCALE = 1.0", "import math\nclass Other(nn.Module): pass\nSCALE = 1.0", set()),
        ("SCALE = 1.0", "SCALE = 1.0\nif __name__ == '__main__': print(1)", set()),
        ("SCALE = 1.0", "SCALE = 1.0\ntorch.manual_seed(1)", {"task", "optimizer"}),
        ("SCALE = 1.0", "SCALE = 1.0\nunused = torch.manual_seed(1)", {"task", "optimizer"}),
        ("SCALE = 1.0", "SCALE = 1.0\n@print\nclass Other: pass", {"task", "optimizer"}),
        ("SCALE = 1.0", "SCALE = 1.0\nclass Other:\n  torch.mine = 1", {"task", "optimizer"}),
    ],
)
def test_an_edit_changes_the_code_that_can_reach_it(write_code, old, new, changed):
    write_code(mine=MINE, helper=HELPER)
    before = codes()
    write_code(mine=MINE.replace(old, new), helper=HELPER.replace(old, new))
    assert {group for group, code in codes().items() if code != before[group]} == changed


@pytest.mark.parametrize(
    "lookup",
    ["getattr(helper, 'un' + 'used')", "vars(helper)['un' + 'used']", "getattr(helper, 'unused')"],
)
def test_code_that_looks_names_up_depends_on_what_it_could_find(write_code, lookup):
    write_code(mine=MINE.replace("SCALE * x", f"{lookup}() * x"), helper=HELPER)
    before = codes()
    write_code(helper=HELPER.replace("return 1", "return 2"))
    assert codes()["task"] != before["task"]


def test_a_large_package_is_not_parsed_and_still_counts(write_code, monkeypatch):
    Path("large").mkdir()
    Path("large/__init__.py").write_text("x = 1\nimport helper\n" + "# padding\n" * 200_000)
    parsed, parse = [], fingerprint._parse
    monkeypatch.setattr(fingerprint, "_parse", lambda text: parsed.append(len(text)) or parse(text))
    seen = []
    for helper, more in (HELPER, ""), (HELPER, "y = 1"), (HELPER + "def f(): pass", "y = 1"):
        Path("large/more.py").write_text(more)
        write_code(mine=MINE.replace("import helper", "from large import helper"), helper=helper)
        seen.append(codes()["task"])
    assert len(set(seen)) == 3 and max(parsed) < 10_000


@pytest.mark.parametrize("unseen", [False, True])
@pytest.mark.parametrize("most_read", [1000, 1])
def test_a_change_to_any_lazily_opened_file_is_other_data(
    write_code, monkeypatch, unseen, most_read
):
    monkeypatch.setattr("bsbench.tasks.user_data.SAMPLE_EXAMPLES", 4)
    monkeypatch.setattr(lazy_files, "MAX_READ_FILES", most_read)
    paths = [Path(f"pictures/{index % 3}/{index}.bin") for index in range(30)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"a")

    def digest():
        write_code(files=FILES)
        return task_of(f"task=files.Lazy +task.unseen={unseen}").fingerprint

    seen = [digest()]
    assert digest() == seen[0]
    for path in paths[::4]:
        path.write_bytes(b"b")
        os.utime(path, ns=(0, 1))
        seen.append(digest())
    assert len(set(seen)) == len(seen)


def test_a_comparison_reruns_only_the_edited_optimizer_and_shows_both_versions(bench, write_code):
    line = "compare task=mine.Line optimizer=mine.Damped,adamw trainer.steps=10 compare.trials=0"
    write_code(mine=MINE, helper=HELPER)
    assert "last edit" not in bench(f"{line} compare.seeds=3").out
    first = pd.read_csv("results/runs/report/comparison.csv")["mean"][0]
    write_code(mine=MINE.replace("DAMPING = 0.5", "DAMPING = 50"))
    for counts in "3 skipped", "6 skipped":
        result = bench(f"{line} compare.seeds=3")
        assert counts in result.err and "Before and after the last edit" in result.out
    table = pd.read_csv("results/runs/report/tables/comparison-line-last-edit.csv")
    latest = pd.read_csv("results/runs/report/comparison.csv")["mean"]
    scores = [float(cell.split()[0]) for cell in table["Test score"]]
    assert list(table.Version) == ["previous", "latest"] and len(latest) == 2
    assert scores == pytest.approx([first, latest[0]], abs=0.01) and scores[1] < scores[0]


def test_a_run_that_went_by_its_whole_file_is_still_skipped_and_pooled(bench, write_code):
    write_code(mine=MINE, helper=HELPER)
    run = bench.train(
        line := "optimizer=mine.Damped trainer.epochs=1 trainer.precision=fp32", "out"
    )
    summary = run.summary | {"optimizer_code": "of the whole file"}
    (run.path / "summary.json").write_text(json.dumps(summary))
    keys = "accelerator", "world_size", "data_fingerprint", "optimizer_code"
    run.path.rename(f"out/{run_name(*jobs_of(line), {key: summary[key] for key in keys})}")
    assert "1 skipped, 1 finished" in bench(f"train -m {line} seed=0,1 output_dir=out").out
    bench("report out")
    assert pd.read_csv("out/report/summary.csv").seeds.tolist() == [2] == [len(runs_in("out"))]
