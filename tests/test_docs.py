import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, runs_in

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("results/*.md")]


def blocks(page, *languages):
    text = (ROOT / "docs" / page).read_text("utf-8")
    return re.findall(rf"```(?:{'|'.join(languages)})\n(.*?)```", text, re.DOTALL)


def test_library_page():
    names = {}
    exec("".join(blocks("library.md", "python")), names)
    assert names["optimizer"].status == "goal_met" and names["min_lr"] < names["max_lr"]


def follow(page):
    """Save a page's files and run its commands. Returns what they print."""
    for content in blocks(page, "python", "yaml"):
        path = Path(content.splitlines()[0].removeprefix("# "))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        ["bash", "-ec", "".join(blocks(page, "bash"))],
        env=os.environ | {"PATH": search_path},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_compare_your_optimizer_page():
    out = follow("compare-your-optimizer.md")
    assert re.search(
        r"\\toprule.*signum & lr=0.003, beta=0.9 & 3 & (\\textbf{)?9\d\.\d\d", out, re.DOTALL
    )


def test_own_task_page():
    assert "Test mae" in follow("own-task.md")
    assert min(run.summary["test_mae"] for run in runs_in()) < 0.05


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
