import re
import shutil
import tarfile
from pathlib import Path

import pytest
from PIL import Image
from support import ROOT

from bsbench.errors import RunError
from scripts import results

ARCHIVES = sorted(ROOT.glob("results/logs/*.tar.xz"))
SWEEP = "train -m optimizer=adam,sgdm trainer.epochs=1"
PAGE = """Words.
<!-- table: study/digits-mlp -->
stale
<!-- end -->
![Curves](figures/study/digits-mlp-curves.png)
"""


def test_logs_rebuild_the_same_report_figures_and_page(bench):
    runs, published = Path("study").resolve(), Path("published")
    bench(f"{SWEEP} seed=0,1 output_dir={runs} data_dir={runs}")
    bench("report study --out direct")
    archive = results.add(runs, published)
    shutil.rmtree(runs)
    (published / "README.md").write_text(PAGE)
    results.build(published)

    rebuilt = published / "reports/study"
    assert (rebuilt / "summary.csv").read_bytes() == Path("direct/summary.csv").read_bytes()
    table = Path("direct/tables/digits-mlp.md").read_text("utf-8").strip()
    assert (published / "README.md").read_text("utf-8") == PAGE.replace("stale", table)
    assert Image.open(published / "figures/study/digits-mlp-curves.png").width > 500
    with tarfile.open(archive) as logs:
        names = {Path(name).name for name in logs.getnames()}
        assert names == {"config.yaml", "summary.json", "metrics.csv"}
        assert not any(str(runs).encode() in logs.extractfile(each).read() for each in logs)


def test_added_runs_join_the_stored_ones_which_are_not_trained_again(bench):
    bench(f"{SWEEP} seed=0 output_dir=here/study")
    bench(f"{SWEEP} seed=1 output_dir=there/study")
    results.add(Path("here/study"), Path())
    before = results.add(Path("there/study"), Path()).read_bytes()
    assert results.add(Path("here/study"), Path()).read_bytes() == before
    shutil.unpack_archive("logs/study.tar.xz", "elsewhere", filter="data")
    assert "4 skipped" in bench(f"{SWEEP} seed=0,1 output_dir=elsewhere/study").out


def test_a_folder_without_results_is_not_stored():
    Path("empty").mkdir()
    with pytest.raises(RunError, match="no finished run"):
        results.add(Path("empty"), Path())


@pytest.mark.parametrize("path", ARCHIVES, ids=lambda path: path.name)
def test_published_logs_are_small_and_name_no_folder(path):
    assert sum(each.stat().st_size for each in ARCHIVES) <= 5_000_000
    with tarfile.open(path) as logs:
        for each in logs:
            assert not re.search(rb"""[ "'=]/\w+/""", logs.extractfile(each).read()), each.name
