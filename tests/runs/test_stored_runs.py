"""Run folders that a release wrote must open in every later one. Never regenerate these."""

import hashlib
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from support import ROOT, Run, runs_in

import bsbench
from bsbench.custom import fingerprint
from bsbench.runs import identity

STORED = ROOT / "tests/stored"
# Each command was run to its end in whole/, and interrupted half-way in cut/.
RECORDS = {
    pairs: json.loads((STORED / pairs / "record.json").read_text())
    for pairs in ("format1-pairs", "format2")
}
# A later revision has changed their results.
REVISED_SINCE = {"format1-pairs": ["study", "table", "text"], "format2": []}


def test_format_1_is_listed_and_reported(bench):
    shutil.copytree(STORED / "format1", "runs")
    assert bench("runs runs").out.splitlines()[-1] == "1 interrupted, 2 finished"
    assert "damaged" not in bench("report runs").out
    means = pd.read_csv("runs/report/summary.csv").set_index("optimizer")["mean"]
    for summary in (run.summary for run in runs_in("runs")[1:]):
        assert means[summary["optimizer"]] == pytest.approx(summary["test_accuracy"])


def arithmetic():
    """A digest of what this processor and these libraries make of a few sums."""
    torch.manual_seed(0)
    maps, matrix = torch.randn(9, 3, 8, 8), torch.randn(37, 64)
    results = [
        (matrix @ matrix.T).softmax(1).sum(0),
        torch.nn.functional.conv2d(maps, maps[:2, :, :5, :5]).sigmoid(),
        torch.nn.LSTM(64, 4)(matrix)[0].detach(),
        matrix.double().numpy() @ np.ones((64, 5)),
    ]
    versions = f"{torch.__version__} {np.__version__} {torch.backends.cpu.get_cpu_capability()}"
    content = b"".join(np.asarray(result).tobytes() for result in results)
    return hashlib.sha256(versions.encode() + content).hexdigest()


def take_revisions_of(pairs, monkeypatch):
    numbers = RECORDS[pairs].get("revisions", {})
    for part in identity.REVISIONS:
        monkeypatch.setitem(identity.REVISIONS, part, numbers.get(part, 1))


@pytest.mark.usefixtures("write_code")  # which forgets the stored task's module afterwards
@pytest.mark.parametrize(
    "pairs, name", [(pairs, name) for pairs in RECORDS for name in RECORDS[pairs]["commands"]]
)
def test_stored_runs_are_skipped_resumed_and_reproduced(bench, monkeypatch, pairs, name):
    """To the last bit, unless the arithmetic or a revision has changed. Then, to rounding."""
    shutil.copytree(STORED / pairs, ".", dirs_exist_ok=True)
    [stored] = runs_in(f"whole/{name}")
    line = RECORDS[pairs]["commands"][name]
    # An optimizer that is named by its class goes by its package's version, whatever is installed.
    release = stored.summary["torch_version"].partition("+")[0]
    monkeypatch.setattr(fingerprint, "_installed", lambda module, _: [(module, release)])
    revised = "Skipped" not in bench(f"train {line} output_dir=whole/{name}").out
    assert revised == (name in REVISED_SINCE[pairs])
    exact = not revised and arithmetic() == RECORDS[pairs]["arithmetic"]
    take_revisions_of(pairs, monkeypatch)
    assert "Skipped" in bench(f"train {line} output_dir=whole/{name}").out
    assert "Resuming after" in bench(f"train {line} output_dir=cut/{name}").err

    original = Run(STORED / pairs / stored.path)
    tolerance = {"rtol": 0, "atol": 0} if exact else {"rtol": 1e-3, "atol": 1e-4}
    for run in *runs_in(f"cut/{name}"), bench.train(line):
        for file in original.path.glob("*.csv"):
            theirs = original.table(file.name)
            pd.testing.assert_frame_equal(run.table(file.name)[list(theirs)], theirs, **tolerance)
        key = "models" if "models" in original.checkpoint else "model"
        torch.testing.assert_close(run.checkpoint[key], original.checkpoint[key], **tolerance)


def test_a_stored_range_test_goes_on_from_within_its_last_trial(bench, monkeypatch):
    shutil.copytree(STORED / "format2", ".", dirs_exist_ok=True)
    take_revisions_of("format2", monkeypatch)
    resumed = bench(f"train {RECORDS['format2']['search']} output_dir=cut/search")
    assert "Resuming the range test" in resumed.err
    [run], [whole] = runs_in("cut/search"), runs_in("whole/search")
    for name in "range_test.csv", "range_trials.csv", "metrics.csv":
        theirs = whole.table(name)
        pd.testing.assert_frame_equal(run.table(name)[list(theirs)], theirs, rtol=1e-3, atol=1e-4)


def test_a_stored_comparison_opens_whole_and_is_kept_when_it_is_made_again(bench):
    shutil.copytree(STORED / "format2", ".", dirs_exist_ok=True)
    theirs = pd.read_csv("comparison.csv")
    assert "do not allow for the luck of tuning" in bench("report comparison").out
    pd.testing.assert_frame_equal(
        pd.read_csv("comparison/report/comparison.csv")[list(theirs)], theirs
    )

    assert bench(f"compare {RECORDS['format2']['comparison']} output_dir=comparison").status == 0
    assert bsbench.load_comparison("comparison").name == "digits-mlp-2"
    stored = bsbench.load_comparison("comparison", "digits-mlp")
    pd.testing.assert_frame_equal(stored.table[list(theirs)], theirs)
    assert len(stored.figure("rates").axes[0].lines) > 2 and "up to 4 runs" in stored.methods
