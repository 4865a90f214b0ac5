import json
import re
from pathlib import Path

import pandas as pd
import pytest
import yaml

import bsbench
from bsbench.comparison.parse import parse_comparison
from bsbench.config.compose import Composer
from bsbench.config.schema import Job
from bsbench.config.validate import validate
from bsbench.errors import InputError
from bsbench.runs import identity, reference
from bsbench.runs.identity import REVISIONS, run_name
from scripts import rivals

SHIPPED = sorted(reference.ARCHIVES.glob("*/*/*"))
OFFLINE = ["digits-autoencoder", "digits-shallow-autoencoder"]
LINE = (
    "optimizer=sgdm,adamw dataset=digits model.hidden=[8] trainer.steps=10 trainer.eval_every=10 "
    "compare.trials=4 compare.seeds=1 hydra/launcher=basic"
)


@pytest.fixture
def compare(bench):
    """Runs a comparison, and returns how many of its runs ended in each way."""

    def run(line, out):
        run.result = bench(f"compare {line} output_dir={out}")
        assert run.result.status == 0, run.result
        counts = re.findall(r"(\d+) (\w+)", re.search(r"Runs: .*", run.result.err)[0])
        return {status: int(count) for count, status in counts}

    return run


@pytest.fixture
def stored(compare, monkeypatch):
    """Ships a small comparison's runs, as if from another machine. Returns their number."""
    monkeypatch.setattr(reference, "ARCHIVES", Path("shipped").absolute())
    count = sum(compare(f"{LINE} compare.reference=false", "first").values())
    rivals.store(Path("first"), Path("shipped/tiny"))
    for path in Path("shipped").glob("*/*/*"):
        runs = reference.read_archive(path)
        for files in runs.values():
            summary = json.loads(files["summary.json"])
            files["summary.json"] = json.dumps(summary | {"hardware": "an abacus"})
        reference.write_archive(path, runs)
    return count


def test_stored_runs_give_the_same_result_and_say_where_they_are_from(compare, stored):
    assert compare(LINE, "second") == {"stored": stored}
    assert (
        "Stored runs, which ship with bsbench, were used for sgdm and adamw" in compare.result.out
    )
    first, second = (bsbench.load_comparison(out) for out in ("first", "second"))
    pd.testing.assert_frame_equal(first.table, second.table)
    assert "an abacus" in second.methods and "ship with" not in first.methods

    final = Path("second", second.choices.run[0])
    with pytest.raises(InputError, match=r"compare\.reference=false"):
        bsbench.load_model(final)
    (final / "metrics.csv").write_text("torn")
    assert compare(LINE, "second") == {"stored": stored}
    pd.testing.assert_frame_equal(bsbench.load_comparison("second").table, first.table)

    assert "stored" not in compare(f"{LINE} compare.reference=false", "second")
    assert compare(LINE, "second") == {"skipped": stored}  # a run that was made here comes first


def test_only_the_very_same_run_is_taken(compare, stored, monkeypatch):
    short = f"{LINE} compare.trials=3"
    for change in "trainer.steps=11", "dataset.limit_train=500", "force=true":
        assert "stored" not in compare(f"{short} {change}", "other")
    assert compare(f"{short} optimizer.momentum=0.5", "third").keys() >= {"stored", "finished"}
    runs = bsbench.load_runs("third")
    assert set(runs.optimizer[runs.reference.notna()]) == {"adamw"}
    monkeypatch.setitem(identity.REVISIONS, "shared", REVISIONS["shared"] + 1)
    assert "stored" not in compare(short, "other")


def test_one_optimizer_alone_meets_the_stored_rivals_as_they_come():
    def spec(line):
        return parse_comparison(Composer(), f"optimizer=torch.optim.NAdam {line}".split())

    found = spec("optimizer.lr=0.123 suite=offline model=autoencoder")
    candidates = found.tasks[0].candidates
    assert list(candidates) == ["NAdam", *reference.stored_optimizers("offline", OFFLINE)]
    assert found.baseline == "adamw" and found.stored == list(candidates)[1:]
    assert [name for name, c in candidates.items() if c.job.config.optimizer.lr == 0.123] == [
        "NAdam"
    ]
    with pytest.raises(InputError, match="two or more"):
        spec("trainer.steps=500")  # for which all the rivals would have to be trained


def test_today_s_protocol_asks_for_the_runs_that_are_shipped(compare):
    """If this fails, the protocol or the suite has changed: run `make rivals`."""
    line = "optimizer=muon,adamw hydra/launcher=basic"
    assert compare(line, "runs").keys() == {"stored"}
    table = bsbench.load_comparison("runs").table.set_index(["task", "optimizer"])
    assert table.untuned_mean.notna().all() and table.speedup.notna().all()


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_shipped_runs_have_today_s_revisions_and_name_no_folder(path):
    """If this fails, results have changed: run `make rivals`."""
    runs = reference.read_archive(path)
    assert not re.search(r"""[ "'=]/\w+/""", json.dumps(runs))
    places = {"data_dir": "data", "output_dir": "runs"}
    for name, files in list(runs.items())[:: len(runs) // 3 + 1]:
        summary = json.loads(files["summary.json"])
        job = Job("train", validate(yaml.safe_load(files["config.yaml"]) | places, "train"))
        facts = {key: value for key, value in summary.items() if not key.endswith("revision")}
        assert run_name(job, facts) == name
        for key in filter(lambda key: key.endswith("_revision"), summary):
            assert summary[key] == REVISIONS[key.removesuffix("_revision")]


def test_the_offline_suite_has_every_first_order_optimizer_in_little_room():
    options = set(Composer().loader.get_group_options("optimizer")) - {
        "custom",
        "pr",
        "pr+",
        "mpr+",
    }
    assert set(reference.stored_optimizers("offline", OFFLINE)) == options
    assert sum(path.stat().st_size for path in SHIPPED) < 4_000_000
