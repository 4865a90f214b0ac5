import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, blocks, runs_in

from bsbench.comparison.parse import parse_comparison
from bsbench.config.compose import Composer

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("results/*.md")]


def test_library_page():
    names = {}
    exec("".join(blocks("library.md", "python")), names)
    assert names["optimizer"].status == "goal_met" and names["min_lr"] < names["max_lr"]


def test_notebook_example(bench):
    bench("train -m optimizer=adam,sgdm trainer.epochs=2")
    names = {}
    exec("".join(blocks("library.md", "py")), names)
    assert len(names["curves"]) == 4 and not names["model"].training


def follow(page, smaller=""):
    """Save a page's files and run its commands, the first with `smaller`. Returns their output."""
    save_files(page)
    return run_commands("".join(blocks(page, "bash")).replace("\n", f" {smaller}\n", 1))


def save_files(page):
    for content in blocks(page, "python", "yaml"):
        path = Path(content.splitlines()[0].removeprefix("# "))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)


def run_commands(script):
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        ["bash", "-ec", script],
        env=os.environ | {"PATH": search_path},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_compare_your_optimizer_page(bench, write_code):
    write_code(mine=blocks("compare-your-optimizer.md", "python")[0])
    [first], recipes = (blocks("compare-your-optimizer.md", kind) for kind in ("bash", "sh"))
    assert len(parse_comparison(Composer(), first.split()[2:]).stored) == 16
    smaller = "optimizer=mine.Signum,adamw compare.trials=3 compare.seeds=1 compare.speedup=false"
    assert "Signum against tuned adamw" in bench(f"{first.removeprefix('bsbench')} {smaller}").out
    assert "Signum" in Path("results/runs/report/tables/comparison-offline.tex").read_text("utf-8")

    ablation, scaling, _ = (parse_comparison(Composer(), each.split()[2:]) for each in recipes)
    assert list(ablation.tasks[0].candidates) == [ablation.baseline, "Signum beta=0.0"]
    assert len(scaling.tasks) == 3


def test_own_code_page():
    follow("own-code.md")
    scores = {run.summary["optimizer"]: run.summary["test_accuracy"] for run in runs_in()}
    assert scores.keys() == {"nadam", "slow_biases", "adam"} and min(scores.values()) > 0.85


def test_the_first_release_s_tutorial_still_works(bench, write_code):
    [signum] = blocks("compare-your-optimizer.md", "python")
    write_code(mine=signum)
    Path("myconf/optimizer").mkdir(parents=True)
    Path("myconf/optimizer/signum.yaml").write_text("_target_: mine.Signum\nlr: 1e-3\nbeta: 0.9\n")
    tune = "dataset.val_fraction=0.2 trainer.epochs=10 output_dir=tuning"
    final = "seed=1,2,3 trainer.epochs=10 output_dir=final"
    for line in (
        "train optimizer=custom optimizer._target_=mine.Signum optimizer.lr=1e-3 "
        "+optimizer.beta=0.95 trainer.epochs=1",
        f"train -m --config-dir myconf optimizer=signum,adam optimizer.lr=0.0003,0.003 {tune}",
        "report tuning",
        f"train -m --config-dir myconf optimizer=signum optimizer.lr=0.003 {final}",
        f"train -m optimizer=sgdm optimizer.lr=0.3 {final}",
        "report final",
    ):
        assert bench(line).status == 0, line
    out = Path("final/report/tables/digits-mlp.tex").read_text("utf-8")
    assert re.search(
        r"\\toprule.*signum & lr=0.003, beta=0.9 & 3 & (\\textbf{)?9\d\.\d\d", out, re.DOTALL
    )


def test_own_task_page():
    smaller = "dataset.limit_train=128 trainer.workers=0 trainer.eval_every=100"
    assert "Test mae" in follow("own-task.md", smaller)
    assert min(run.summary["test_mae"] for run in runs_in()) < 0.05
    assert runs_in("scored")[0].summary["test_auc"] > 0.85


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
