import unicodedata
from pathlib import Path

import numpy as np
import pytest
from support import OPTIMIZERS, assert_same_run, config_of, runs_in

from bsbench.data import csv_table, table_files
from bsbench.errors import InputError
from bsbench.tasks.tables import Standardise

HEADER = ["größe", "weight", "colour", "kind"]
ROWS = [
    [
        f"{1.25 + n % 7 + 3 * (n % 2):.2f}",
        f"{1000.5 + 37 * n}",
        ["café", "red", "grün"][n % 3],
        kind,
    ]
    for n, kind in enumerate(["None", "NA"] * 15)
]
ROWS[4][1] = ROWS[5][2] = ""


def text(rows=ROWS, header=HEADER, delimiter=",", change=lambda cell: cell):
    lines = [header] * bool(header) + [list(map(change, row)) for row in rows]
    return "".join(delimiter.join(line) + "\n" for line in lines)


def read(content, settings=""):
    Path("t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return csv_table.read_csv_table(config_of(f"dataset=csv dataset.path=t.csv {settings}").dataset)


def with_cell(row, column, cell):
    rows = [list(row) for row in ROWS]
    rows[row][column] = cell
    return text(rows)


def grouped(cell):
    return f"{float(cell):,}" if cell[:1].isdigit() else cell


def test_clean_file():
    source = read(text())
    np.testing.assert_equal(
        source.arrays["features"][3:6],
        [[7.25, 1111.5, 0], [5.25, np.nan, 1], [9.25, 1185.5, np.nan]],
    )
    assert source.arrays["labels"].tolist() == [0, 1] * 15
    for fact in "30 rows", "2 numeric and 1 text", "2 missing", "kind", "None (15), NA (15)":
        assert fact in source.description


SAVED_AS = {
    "semicolons and decimal commas": text(delimiter=";", change=lambda c: c.replace(".", ",")),
    "quoted decimal commas": text(change=lambda c: '"' + c.replace(".", ",") + '"'),
    "thousands": text(change=lambda c: f'"{grouped(c)}"'),
    "German thousands": text(
        delimiter=";", change=lambda c: grouped(c).translate({44: 46, 46: 44})
    ),
    "tabs in UTF-16": text(delimiter="\t").encode("utf-16"),
    "BOM and CRLF": text().replace("\n", "\r\n").encode("utf-8-sig"),
    "Windows-1252": text().encode("cp1252"),
    "accents in two ways": text(ROWS[:9]) + unicodedata.normalize("NFD", text(ROWS[9:], None)),
    "NUL padding": text().replace("red,", "red\0,", 1),
    "stray spaces": text(delimiter=" , "),
    "blank rows": "\n" + text().replace("\n", "\n,,,\n\n"),
    "a title": "Survey of 2024, wave 2\n\n" + text(),
    "a padded title and a note": "Survey,,,\n" + text() + ",,,\nSource: our lab,,,\n",
    "trailing delimiters": text().replace("\n", ",\n"),
    "no header": text(header=None, change=lambda c: c or "?"),
    "whitespace": text(header=None, delimiter="  ", change=lambda c: (c or "?").rjust(7)),
    "quotes as characters between tabs": text(delimiter="\t").replace("red", '"dark" red'),
    "an index": text([[str(n), *row] for n, row in enumerate(ROWS)], ["", *HEADER]),
    "names": text([[f"P{n}x", *row] for n, row in enumerate(ROWS)], ["protein", *HEADER]),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them(form):
    assert read(SAVED_AS[form]).fingerprint == read(text()).fingerprint


def test_what_is_left_out_is_named():
    assert "protein (an ID)" in read(SAVED_AS["names"]).description
    assert "outside the table: 1, 34" in read(SAVED_AS["a padded title and a note"]).description


THREE_DIGITS = text(
    [[f"{n % 4 + 1},{n % 3}25", *row[2:]] for n, row in enumerate(ROWS)], HEADER[1:], ";"
)
LARGE_IDS = text([[str(n * 7919 % 1000), *row] for n, row in enumerate(ROWS)], None)


@pytest.mark.parametrize(
    "content, cause, fix",
    [
        (
            with_cell(9, 0, "broken"),
            "line 11 has 'broken'.*dataset.missing",
            "dataset.missing=broken",
        ),
        (with_cell(9, 0, "inf"), "line 11.*dataset.categorical", "dataset.categorical=1"),
        (with_cell(2, 3, ""), "line 4 has no class", "dataset.skip_unlabelled=true"),
        (
            with_cell(2, 3, "a,b"),
            "4 cells a line, unlike line 4.*skip_lines",
            "dataset.skip_lines=[4]",
        ),
        (text() + "3.5,12\n", "unlike line 32", "dataset.skip_lines=[32]"),
        (THREE_DIGITS, "1,025.*dataset.decimal", "dataset.decimal=comma"),
        (text(header=["2020", "2021", "colour", "kind"]), "dataset.header", "dataset.header=true"),
        (
            text([row[::-1] for row in ROWS], HEADER[::-1]),
            "größe, has 10 different numbers",
            "dataset.target=kind",
        ),
        (LARGE_IDS, "column 1 could be an ID.*dataset.ignore", "dataset.ignore=[1]"),
    ],
    ids=range(9),
)
def test_ambiguity_is_named_with_the_key_that_settles_it(content, cause, fix):
    with pytest.raises(InputError, match=cause):
        read(content)
    assert read(content, fix).classes == 2


@pytest.mark.parametrize(
    "content, settings, message",
    [
        ("", "", "no table"),
        ("Survey\n" + text([]), "", "no table"),
        (bytes(range(256)) * 9, "", "not a text file"),
        (text(), "dataset.target=knid", "Did you mean kind"),
        (text().replace(",red,", ',"red,'), "", "line 3.*quote"),
    ],
    ids=range(5),
)
def test_bad_input(content, settings, message):
    with pytest.raises(InputError, match=message):
        read(content, settings)


def test_limits(monkeypatch):
    monkeypatch.setattr(csv_table, "MAX_ENCODED_CELLS", 100)
    with pytest.raises(InputError, match="with column colour"):
        read(text())
    monkeypatch.setattr(table_files, "MAX_BYTES", 100)
    with pytest.raises(InputError, match="over the limit"):
        read(text())


def test_encoding_is_fitted_on_the_training_rows_alone():
    nan = np.nan
    features = np.array([[1, 7, 0], [3, 7, 1], [nan, 7, 1], [1e9, 8, 2], [nan, 7, nan]])
    assert Standardise(features[:3], [True, True, False], {}).encode(features).tolist() == [
        [-1, 0, 1, 0],
        [1, 0, 0, 1],
        [0, 0, 0, 1],
        [1e9, 0, 0, 0],
        [0, 0, 0, 1],
    ]


def test_every_optimizer_trains_on_a_table(bench):
    Path("t.csv").write_text(text(), "utf-8")
    line = "train -m dataset=csv dataset.path=t.csv trainer.epochs=3 range_test.steps=200"
    result = bench(f"{line} optimizer={','.join(OPTIMIZERS)}")
    assert result.status == 0 and "Read t.csv: 30 rows" in result.err
    assert [len(run.simulations) for run in runs_in()] == [5] * len(OPTIMIZERS)


def test_identity_follows_the_content_and_not_the_file(bench):
    runs = []
    for name, content in ("a", text()), ("b", SAVED_AS["a title"]), ("c", with_cell(0, 0, "2")):
        Path(name).write_text(content, "utf-8")
        runs.append(bench.train(f"dataset=csv dataset.path={name} optimizer=adam trainer.epochs=2"))
    assert runs[0].path.name == runs[1].path.name != runs[2].path.name
    assert_same_run(*runs[:2])
