import json
import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from scipy import stats
from support import config_of

from bsbench.report import statistics, write
from bsbench.report.formats import Table, as_csv, as_latex, as_markdown

REPORT = Path("runs/report")


@pytest.fixture(autouse=True)
def without_figures(monkeypatch, request):
    if "figures" not in request.node.name:
        monkeypatch.setattr(write, "MAX_FIGURES", 0)


def invent(line, accuracies, validation=None, status="finished", **summary):
    """A run per accuracy, which it reaches in its last epoch. Seeds count from 0."""
    config = config_of(line).plain()
    epochs = config["trainer"]["epochs"]
    for seed, accuracy in enumerate(accuracies):
        folder = Path("runs", f"run{len(list(Path().glob('runs/run*')))}")
        folder.mkdir(parents=True)
        (folder / "config.yaml").write_text(yaml.safe_dump(config | {"seed": seed}))
        epoch = np.arange(1, epochs + 1)
        columns = dict.fromkeys(["train_accuracy", "test_accuracy"], accuracy * epoch / epochs)
        columns |= {"val_accuracy": validation} if validation else {}
        table = pd.DataFrame({"epoch": epoch, **columns, "gradient_passes": epoch, "seconds": 2})
        table.to_csv(folder / "metrics.csv", index=False)
        facts = {key: config[key]["name"] for key in ("dataset", "model", "optimizer")}
        facts |= {"format": 1, "status": status, "epoch": epochs, "error": "no luck"}
        (folder / "summary.json").write_text(json.dumps(facts | summary))


def table(name):
    return pd.read_csv(REPORT / f"tables/{name}.csv", dtype=str, keep_default_na=False)


def test_interval_by_hand():
    # The deviation is 1, and t(0.975, 2) = 4.3027.
    assert statistics.mean_interval([1, 2, 3]) == pytest.approx((2, -0.4841, 4.4841, 3), abs=1e-4)
    corrected = statistics.mean_interval([1, 2, 3], overlap=2 / 3)
    assert corrected.high == pytest.approx(2 + 4.3027, abs=1e-4)
    assert math.isnan(statistics.mean_interval([1]).low)


@pytest.mark.parametrize("hits", [0, 3, 20])
def test_share_interval_equals_scipys(hits):
    expected = stats.binomtest(hits, 20).proportion_ci()
    assert statistics.share_interval(hits, 20)[1:3] == pytest.approx(expected)


def test_profiles_by_hand():
    costs = np.array([[1, 2], [6, 2], [3, 3], [math.inf, 5], [math.inf, math.inf]])
    first, second = statistics.performance_profiles(costs)
    assert np.array(first).tolist() == [[1, 3], [0.4, 0.6]]
    assert np.array(second).tolist() == [[1, 2], [0.6, 0.8]]


def test_main_table_by_hand(bench):
    invent("optimizer=adam trainer.epochs=10", [0.90, 0.92, 0.94])
    invent("optimizer=sgdm trainer.epochs=10", [0.80, 0.81, 0.82, 0.5])
    assert "adam is clearly ahead" in bench("report runs").out
    adam = table("digits-mlp").iloc[0]
    assert adam.tolist()[2:] == [
        *["3", "92.00", "[87.03, 96.97]", "sgdm", "+11.00", "[+8.52, +13.48]"],
        *["92.00", "94.00", "8.3", "16.7"],  # the target is SGDM's mean, 73.25
    ]
    row = pd.read_csv(REPORT / "summary.csv").iloc[0]
    assert (row.optimizer, row.metric, row.seeds, row.diverged) == ("adam", "test_accuracy", 3, 0)
    assert [row.ci_low, row.ci_high] == pytest.approx(
        stats.t.interval(0.95, 2, 0.92, 0.02 / 3**0.5)
    )


@pytest.mark.parametrize("theirs", [[0.91, 0.90, 0.93], [0.5]])
def test_no_winner_without_a_clear_interval(bench, theirs):
    invent("optimizer=adam", [0.90, 0.92, 0.94])
    invent("optimizer=sgdm", theirs)
    assert "No winner" in bench("report runs").out


def test_only_seeds_are_averaged_and_only_equal_budgets_compared(bench):
    for line in "", "optimizer.eps=1e-3", "trainer.epochs=5", "dataset.limit_train=99":
        invent(f"optimizer=adam {line}", [0.5, 0.6])
    invent("optimizer=adam", [0.7], data_fingerprint="other")
    invent("optimizer=adam output_dir=copy", [0.5])
    out = bench("report runs").out
    summary = pd.read_csv(REPORT / "summary.csv")
    assert sorted(summary.seeds) == [1, 2, 2, 2, 2] and summary.reduced.sum() == 1
    assert {"optimizer.eps", "trainer.epochs", "dataset.limit_train"} < set(summary)
    assert out.count("digits, mlp") == 4 and "(reduced)" in out and "duplicate" in out


def test_validation_data_chooses_and_an_edge_is_flagged(bench):
    for lr, test, validation in (0.001, 0.99, 0.5), (0.01, 0.8, 0.6), (0.1, 0.7, 0.7):
        invent(f"optimizer=adam optimizer.lr={lr} dataset.val_fraction=0.1", [test], validation)
    bench("report runs")
    [(_, row)] = table("digits-mlp").iterrows()
    assert (row.Settings, row["Test accuracy, %"]) == ("lr=0.1", "70.00")
    assert row.Notes == "lr at the edge of its grid" and len(table("digits-mlp-tuning")) == 3


def test_a_bound_that_the_user_set_is_not_credited_to_the_range_test(bench):
    invent("dataset=mnist optimizer.max_lr=0.7", [0.99], min_lr=0.0233, max_lr=0.7)
    Path("runs/run0/range_test.csv").write_text("lr,loss\n0.1,1\n")  # as in the first release
    invent("dataset=mnist", [0.9], min_lr=0.02, max_lr=0.6)
    bench("report runs")
    assert table("table-1").Here.tolist() == ["0.02 to 0.6"]


def test_runs_without_a_result_are_shown_as_such(bench):
    invent("optimizer=adam", [0.9] * 5)
    invent("optimizer=sgd", [0.9], status="diverged", diverged_epoch=3)
    invent("optimizer=sgdm", [0.9], status="failed")
    invent("optimizer=adamw", [0.9], status="running")
    Path("runs/run0/summary.json").write_text("{")
    Path("runs/run1/metrics.csv").write_text(Path("runs/run1/metrics.csv").read_text()[:-9])
    Path("runs/run2/config.yaml").write_text("!!python/object/apply:os.mkdir [ran]")
    assert bench("report runs").status == 0 and not Path("ran").exists()
    assert table("problems").Status.tolist() == ["damaged"] * 3 + ["diverged", "failed", "died"]
    summary = pd.read_csv(REPORT / "summary.csv").set_index("optimizer")
    assert (summary.seeds["adam"], summary.seeds["sgd"], summary.diverged["sgd"]) == (2, 0, 1)


@pytest.mark.parametrize(
    "bsadam, epochs, verdict",
    [
        ([0.9801, 0.9799, 0.9800], 100, "reproduced"),
        ([0.9701, 0.9699, 0.9700], 100, "not reproduced"),
        ([0.9700, 0.9900, 0.9800], 100, "inconclusive"),
        ([0.9801, 0.9799, 0.9800], 10, "not run at the paper's scale"),
    ],
)
def test_verdicts(bench, bsadam, epochs, verdict):
    task = f"dataset=mnist trainer.epochs={epochs}"
    invent(f"{task} optimizer=sgdm", [0.98] * 3)
    invent(f"{task} optimizer=sgdm optimizer.lr=0.5", [0.5] * 3)  # not the paper's rate
    invent(f"{task} optimizer.min_lr=0.01 optimizer.max_lr=0.5", bsadam)
    bench("report runs")
    assert table("claims").Verdict[0] == verdict


def test_names_stay_text():
    name = r"=1+1 <b>|\input{x} 5% $a_b$ [c](d)"
    hostile = Table("t", "one\ntwo", ["Name", "Value"], [[name, "-1.5"]])
    assert as_csv(hostile.header, hostile.rows) == f"Name,Value\n'{name},-1.5\n"
    assert r"\<b\>\|\\input{x} 5% \$a_b\$ [c\](d) | -1.5" in as_markdown(hostile)
    latex = as_latex(hostile)
    assert r"\textbar{}\textbackslash{}input\{x\} 5\% \$a\_b\$ {[}c{]}(d) & $-$1.5 \\" in latex
    assert latex.startswith("% one two\n")


def test_names_stay_text_in_the_page_and_its_figures(bench):
    invent("optimizer=adam", [0.9], optimizer=r"_<script>$\bad$", dataset="../<i>")
    assert bench("report runs").status == 0
    page = (REPORT / "index.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page and "<i>" not in page
    assert sorted(path.name for path in REPORT.glob("figures/*")) == [
        "i-mlp-curves.pdf",
        "i-mlp-curves.png",
    ]


def test_stale_files_go_and_the_users_own_stay(bench):
    invent("optimizer=adam", [0.9], dataset="old")
    bench("report runs")
    (REPORT / "tables/mine.tex").touch()
    Path("runs/run0/summary.json").unlink()
    bench("report runs")
    assert (REPORT / "tables/mine.tex").exists() and not list(REPORT.glob("tables/old*"))
    Path("index.html").write_text("my home page")
    assert "index.html is not from a report" in bench.refusal("report runs --out .")


def test_real_runs_give_all_figures_without_torch(bench):
    short = "trainer.epochs=5 range_test.steps=300 dataset.val_fraction=0.1 output_dir=runs"
    bench(f"train {short}")
    bench(f"train -m optimizer=sgdm optimizer.lr=0.01,0.1,1e6 {short}")
    bench(
        "train -m dataset=iris dataset.folds=3 dataset.block_size=1 optimizer=pr,mpr+"
        " output_dir=runs"
    )
    script = "import sys, bsbench.cli as c; sys.modules['torch'] = None; c.main(['report', 'runs'])"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert {path.stem for path in REPORT.glob("figures/*.pdf")} == {
        *(f"digits-mlp-{kind}" for kind in ("curves", "sensitivity", "bounds1", "range-test")),
        *(f"iris-mlp-{kind}" for kind in ("curves", "profile-time", "profile-evaluations")),
    }
    page = (REPORT / "index.html").read_text()
    assert all(
        link.startswith(("#", "data:")) for link in re.findall(r'(?:src|href)="(.{6})', page)
    )

    row = pd.read_csv(REPORT / "summary.csv").set_index("optimizer").loc["pr"]
    folds = pd.read_csv(*Path("runs").glob("iris-mlp-pr-*/simulations.csv")).test_accuracy
    assert row.ci_high - row["mean"] == pytest.approx(
        4.302653 * (folds.var() * (1 / 3 + 1 / 2)) ** 0.5
    )
