"""Whatever standard writers write is read back, or refused for a reason that is named."""

import csv
import gzip
import os
from pathlib import Path

import arff
import numpy as np
import pandas as pd
import pytest
from support import config_of

from bsbench.data.csv_table import read_csv_table
from bsbench.errors import InputError

TABLES = int(os.getenv("BSBENCH_TEST_TABLES", "100"))
WORDS = [
    *("red", "dark blue", "café", "'tis", "'quoted'", "it's", '5" nail', 'say "hi"', "a, b", "a;b"),
    *(
        "x|y",
        "two\nlines",
        "chipped,\nthen glued, twice, badly",
        "50%",
        "#1",
        "back\\slash",
        "tab\tbed",
    ),
]
HEADINGS = ["length", "petal width", "größe", "a,b", "it's", "w (cm)", "x1", "x2", "hue", "note"]


@pytest.fixture
def read():
    usual = config_of("dataset=csv dataset.path=t.csv").dataset
    return lambda path, **keys: read_csv_table(usual.replace(path=Path(path), **keys))


def made_up(random):
    rows, columns = int(random.integers(25, 60)), {}
    for name in random.permutation(HEADINGS)[: random.integers(2, 6)]:
        kind = random.choice(["float", "int", "text", "empty"], p=[0.45, 0.15, 0.33, 0.07])
        if kind == "float" or not columns:
            values = random.normal(3, 9, rows).round(2) + 0.0  # a workbook has no -0
        elif kind == "int":
            values = random.integers(-3, 9, rows)
        else:
            values = random.choice(random.permutation(WORDS)[:3], rows)
        lacks = random.random(rows) < (
            1 if kind == "empty" and columns else random.choice([0, 0.15])
        )
        columns[name] = pd.Series(values).mask(lacks)
    frame = pd.DataFrame(columns)[random.permutation(list(columns))]
    return frame.assign(state=random.permutation(np.resize(["sound", "not so", "faulty"], rows)))


def by_pandas(frame, random):
    options = {
        "sep": random.choice([",", ";", "\t", "|", " "]),
        "quoting": int(random.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])),
        "header": bool(random.random() < 0.8),
        "lineterminator": random.choice(["\n", "\r\n"]),
    }
    if random.random() < 0.1:
        options |= {"quoting": csv.QUOTE_NONE, "escapechar": "\\"}
        frame.replace("back\\slash", "slash", inplace=True)  # doubled, it could be meant so
    index = random.choice(["none", "counting", "shuffled"]) if options["header"] else "none"
    if index == "shuffled":
        frame = frame.set_axis(random.permutation(2 * len(frame))[: len(frame)])
    return frame.to_csv(index=index != "none", **options)


def by_r(frame, random):
    """As write.table, write.csv and write.csv2 do it. A missing text is a bare NA."""
    sep, mark, quote = [(" ", ".", '\\"'), ("\t", ".", '\\"'), (",", ".", '""'), (";", ",", '""')][
        random.integers(4)
    ]

    def cell(value):
        if isinstance(value, str):
            return '"' + value.replace('"', quote) + '"'
        return "NA" if pd.isna(value) else f"{value:g}".replace(".", mark)

    lines = [list(frame), *frame.to_numpy(object).tolist()]
    if random.random() < 0.7:
        lines = [
            [""] * (quote == '""') + lines[0],
            *([str(n), *r] for n, r in enumerate(lines[1:], 1)),
        ]
    return "".join(sep.join(map(cell, line)) + "\n" for line in lines)


def bare(word):
    """Whether these marks quote, escape or belong to a word makes no difference to the table."""
    return None if pd.isna(word) else word.translate({ord("'"): "", ord("\\"): "", ord("\t"): " "})


def assert_reads_back(source, frame):
    *names, target = frame.dropna(axis=1, how="all")
    assert [source.names[label] for label in source.arrays["labels"]] == list(frame[target])
    columns = zip(names, source.arrays["features"].T, source.categories.items(), strict=True)
    for name, values, (heading, categories) in columns:
        assert heading == name or heading.isdigit()
        if frame[name].dtype.kind in "if":
            np.testing.assert_allclose(values, frame[name].astype(float))
        else:
            words = [None if np.isnan(value) else categories[int(value)] for value in values]
            assert list(map(bare, words)) == list(map(bare, frame[name]))


@pytest.mark.parametrize("writer", [by_pandas, by_r])
def test_standard_writers(read, writer):
    refusals = []
    for seed in range(TABLES):
        random = np.random.default_rng(seed)
        frame = made_up(random)
        if writer is by_r:
            frame = frame.dropna(axis=1, how="all")
            frame = frame.fillna(
                {name: "NA" for name in frame if frame[name].dtype.kind not in "if"}
            )
        Path("t.txt").write_text(content := writer(frame, random), "utf-8", newline="")
        try:
            assert_reads_back(read("t.txt"), frame)
        except InputError as error:
            refusals.append(f"{seed}: {error}\n{content[:200]}")
        except (AssertionError, ValueError) as error:
            raise AssertionError(f"{seed}: {content[:300]}") from error
    assert all("dataset." in refusal or "quote" in refusal for refusal in refusals)
    assert len(refusals) <= 0.02 * TABLES, "\n".join(refusals[:12])


def test_every_format_gives_the_same_table(read):
    for seed in range(6):
        frame = made_up(np.random.default_rng(seed)).replace(r"[\n\t\\]", " ", regex=True)
        frame = frame.dropna(axis=1, how="all")
        kinds = [
            (name, "REAL" if column.dtype.kind in "if" else sorted(column.dropna().unique()))
            for name, column in frame.items()
        ]
        rows = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
        text = arff.dumps({"relation": "t", "attributes": kinds, "data": rows})
        Path("t.ARFF").write_text(text, "utf-8")
        Path("t.arff.gz").write_bytes(gzip.compress(text.encode()))
        frame.to_csv("t.csv.gz")
        frame.to_excel("t.xlsx", startrow=2, startcol=1)
        frame.sample(frac=1, random_state=0).sort_index().to_parquet("t.parquet")
        sources = [read(path) for path in sorted(Path().glob("t.*"))]
        assert_reads_back(sources[0], frame)
        assert [source.fingerprint for source in sources] == [sources[0].fingerprint] * 5


def test_arff_header_says_which_columns_are_categories(read):
    head = "% a note\n@relation t\n@attribute a real\n@attribute 'b c' {0,1,2}\n@attribute y {0,1}"
    Path("t.arff").write_text(f"{head}\n@data\n1.5,2,1\n{{0 3,1 1}}\n?,0,1\n")
    source = read("t.arff")
    np.testing.assert_equal(source.arrays["features"], [[1.5, 0], [3, 1], [np.nan, 2]])
    assert list(source.arrays["is_numeric"]) == [True, False] and source.names == ["1", "0"]
    Path("t.arff").write_text(f"{head}\n@data\n1.5,2,1\n1,7,1\n")
    with pytest.raises(InputError, match=r"as ARFF.*7.*line 8"):
        read("t.arff")


def test_a_workbook_with_several_sheets_asks(read):
    frame = made_up(np.random.default_rng(0))
    with pd.ExcelWriter("t.xlsx") as book:
        frame.head(3).to_excel(book, sheet_name="notes")
        frame.to_excel(book, sheet_name="data")
    with pytest.raises(InputError, match=r"notes, data.*dataset.sheet"):
        read("t.xlsx")
    assert_reads_back(read("t.xlsx", sheet="data"), frame)


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet", "t.arff", "t.csv.gz", "t.xls"])
def test_a_damaged_file_is_named(read, name):
    Path(name).write_text("a,b\n1,2\n")
    with pytest.raises(InputError, match=name):
        read(name)
