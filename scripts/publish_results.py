"""Copy the part of a report that belongs in results/: Markdown, summary.csv and small PNGs."""

import argparse
import shutil
import tempfile
from pathlib import Path

from PIL import Image

from bsbench.report.write import write_report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help="a folder of runs")
    parser.add_argument("out", type=Path, help="such as results/papers")
    options = parser.parse_args()
    (options.out / "figures").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        report = Path(name)
        write_report(options.runs, report)
        shutil.copy(report / "report.md", options.out / "README.md")
        shutil.copy(report / "summary.csv", options.out)
        for figure in report.glob("figures/*.png"):
            small = Image.open(figure).convert("RGB").quantize(256, Image.Quantize.FASTOCTREE)
            small.save(options.out / "figures" / figure.name, optimize=True)


if __name__ == "__main__":
    main()
