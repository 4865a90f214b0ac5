import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from invented import REPORT, invent, summary, table
from scipy import stats

from bsbench.report import statistics
from bsbench.report.formats import Table, as_csv, as_latex, as_markdown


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
    assert adam.tolist()[2:13] == [
        *["3", "92.00", "[87.03, 96.97]", "sgdm", "+11.00", "[+8.52, +13.48]"],
        *["92.00", "94.00", "3", "6.0", "12.0"],  # the target is SGDM's worst seed, 50
    ]
    latex = (REPORT / "tables/digits-mlp.tex").read_text()
    assert r"Adam & lr=0.001 & 3 & \textbf{92.00} & {[}87.03, 96.97{]} \\" in latex
    assert summary().winner.tolist() == [True, False]
    bench("report runs --target 0.8")
    assert table("digits-mlp-costs")["Seeds reaching target"].tolist() == ["3", "3"]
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
    rows = summary()
    assert sorted(rows.seeds) == [1, 2, 2, 2, 2] and rows.reduced.sum() == 1
    assert {"optimizer.eps", "trainer.epochs", "dataset.limit_train"} < set(rows)
    assert out.count("digits, mlp") == 4 and "(reduced)" in out and "duplicate" in out


def test_validation_data_chooses_and_an_edge_is_flagged(bench):
    for lr, test, validation in (0.001, 0.99, 0.5), (0.01, 0.8, 0.6), (0.1, 0.7, 0.65):
        invent(f"optimizer=adam optimizer.lr={lr} dataset.val_fraction=0.1", [test], validation)
    bench("report runs")
    [(_, row)] = table("digits-mlp").iterrows()
    assert (row.Settings, row.Trials, row["Validation accuracy, %"]) == ("lr=0.1", "3", "65.00")
    assert "Test accuracy" not in (REPORT / "index.html").read_text()
    assert summary().query("chosen")["mean"].tolist() == [0.7]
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
    rows = summary().set_index("optimizer")
    assert (rows.seeds["adam"], rows.seeds["sgd"], rows.diverged["sgd"]) == (2, 0, 1)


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


def test_a_files_name_keeps_its_meaning(bench):
    def titles():
        bench("report runs")
        paths = [path for path in REPORT.glob("tables/csv-mlp*.tex") if path.stem.count("-") == 1]
        return {path.stem: path.read_text().split()[2] for path in paths}

    Path("runs").mkdir()
    line = "dataset=csv dataset.folds=null optimizer=adam dataset.path"
    invent(f"{line}=b.csv trainer.epochs=2", [0.9], data_fingerprint="b")
    assert titles() == {"csv-mlp": "b.csv,"}
    invent(f"{line}=a.csv", [0.9], data_fingerprint="a")
    assert titles() == {"csv-mlp": "b.csv,", "csv-mlp_2": "a.csv,"}
    shutil.rmtree("runs/run0")
    assert titles() == {"csv-mlp_2": "a.csv,"}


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
        *(f"digits-mlp-{kind}" for kind in ("curves", "losses", "sensitivity")),
        *(f"digits-mlp-{kind}" for kind in ("bounds1", "range-test")),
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
