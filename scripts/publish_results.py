"""Copy the part of a report that belongs in results/: Markdown, summary.csv and small PNGs."""

import argparse
import shutil
import tempfile
from pathlib import Path

from PIL import Image

from bsbench.report.write import write_report


def without_column(page: str, name: str) -> str:
    lines, place = [], None
    for line in page.splitlines():
        cells = line.split("|")
        if f" {name} " in cells:
            place = cells.index(f" {name} ")
        elif not line.startswith("|"):
            place = None
        lines.append("|".join(cell for n, cell in enumerate(cells) if n != place))
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help="a folder of runs")
    parser.add_argument("out", type=Path, help="such as results/papers")
    parser.add_argument("--busy", action="store_true", help="the runs shared their machine")
    options = parser.parse_args()
    (options.out / "figures").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        report = Path(name)
        write_report(options.runs, report)
        page = (report / "report.md").read_text("utf-8")
        if options.busy:  # wall-clock times would mislead
            page = without_column(page, "Seconds to target")
        (options.out / "README.md").write_text(page, "utf-8")
        shutil.copy(report / "summary.csv", options.out)
        for figure in report.glob("figures/*.png"):
            small = Image.open(figure).convert("RGB").quantize(256, Image.Quantize.FASTOCTREE)
            small.save(options.out / "figures" / figure.name, optimize=True)


if __name__ == "__main__":
    main()
