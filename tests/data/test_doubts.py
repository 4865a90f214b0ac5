"""A doubtful table stops, with overrides that settle it. An ordinary one asks nothing."""

import gzip
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import config_of

from bsbench.data import table_files
from bsbench.data.csv_table import read_csv_table
from bsbench.errors import InputError

RANDOM = np.random.default_rng(0)
LENGTH, WIDTH = RANDOM.normal(5, 1, (2, 60)).round(2)
STATE = np.resize(["sound", "faulty", "sound"], 60)
COLOUR, GRADE = RANDOM.choice(["red", "green", "blue"], 60), RANDOM.integers(1, 6, 60)
FLAG, OTHER_FLAG, THIRD_FLAG = RANDOM.integers(2, size=(3, 60))


def read(table, settings="", **options):
    if isinstance(table, dict):
        table = pd.DataFrame(table).to_csv(index=False, **options)
    Path("t.csv").write_bytes(table.encode() if isinstance(table, str) else table)
    return read_csv_table(config_of(f"dataset=csv dataset.path=t.csv {settings}").dataset)


def asked(table, settings=""):
    """The message, and the overrides at its end."""
    with pytest.raises(InputError) as caught:
        read(table, settings)
    message = str(caught.value)
    return message, message.splitlines()[-1].rpartition(" Add: ")[2]


@pytest.mark.parametrize(
    "table, overrides",
    [
        ({"Class": STATE, "a": LENGTH, "colour": COLOUR}, "dataset.target=Class"),
        ({"label": FLAG, "a": LENGTH, "b": GRADE}, "dataset.target=label"),
        ({"a": LENGTH, "state": STATE, "b": GRADE}, "dataset.target=state"),
        ({"state": STATE, "a": LENGTH, "b": WIDTH}, "dataset.target=state"),
        ({"party": STATE, "a": FLAG, "b": OTHER_FLAG, "c": THIRD_FLAG}, "dataset.target=party"),
        ({"a": LENGTH, "ok": STATE == "sound", "state": STATE}, "'dataset.ignore=[ok]'"),
        ({"a": LENGTH, "code": (STATE == "sound") + 3, "state": STATE}, "'dataset.ignore=[code]'"),
        ({"a": LENGTH, "b": WIDTH}, "dataset.regression=true"),
        ({"a": LENGTH, "state": [*STATE[:-1], "Sound"]}, "dataset.merge_classes=true"),
        ({"a": LENGTH, "state": [*STATE[:-1], "sound."]}, "dataset.merge_classes=true"),
        ({"a": LENGTH, "state": [*STATE[:40], *[""] * 20]}, "dataset.skip_unlabelled=true"),
        ({"type": STATE, "veil": "thin", "rings": GRADE, "shore": COLOUR}, "dataset.target=type"),
        ({"a": LENGTH, "hue": ["Red.", *COLOUR[1:]], "y": FLAG}, "dataset.merge_categories=true"),
        ({"a": LENGTH, "state": STATE, "remark": "none"}, "dataset.target=state"),
        ({"a": LENGTH, "ok": FLAG, "name": [f"p{n}" for n in range(60)]}, "dataset.target=ok"),
    ],
    ids=range(15),
)
def test_a_doubt_and_what_settles_it(table, overrides):
    assert asked(table)[1] == overrides
    assert read(table, overrides).classes in (0, 2)


def test_the_other_answer_is_taken_too():
    table = {
        "class": FLAG,
        "ok": STATE == "sound",
        "state": [*STATE[:30], *np.char.upper(STATE[30:])],
    }
    settings = "dataset.target=state dataset.keep=ok dataset.merge_classes="
    assert [read(table, settings + answer).classes for answer in ("true", "false")] == [2, 4]


def test_merged_categories_give_the_clean_table():
    typed = {"colour": [*COLOUR[:50], *np.char.upper(COLOUR[50:])], "a": LENGTH, "y": FLAG}
    merged, apart = (read(typed, f"dataset.merge_categories={way}") for way in ("true", "false"))
    assert merged.fingerprint == read(typed | {"colour": COLOUR}).fingerprint
    assert sorted(apart.categories["colour"]) == sorted(set(typed["colour"]))


RENTS, YEARS = (
    20 * RANDOM.integers(20, 70, 600),
    1 + RANDOM.poisson(3, 600) * 2 + np.arange(600) % 2,
)


@pytest.mark.parametrize(
    "name, values, answer, classes",
    [
        ("rent", RENTS, "true", 0),
        ("label", RENTS, "true", 0),
        ("rent", RENTS // 200 * 200, "true", 0),
        ("years", YEARS, "true", 0),
        ("y", np.minimum(YEARS, 14), "true", 0),
        ("dose", np.arange(600) % 3 / 2, "true", 0),
        ("letter", np.arange(600) % 26, "false", 26),
        ("y", np.arange(600) % 26, None, 26),
        ("class", np.minimum(YEARS, 14), None, 14),
        ("grade", np.arange(600) % 5 + 3, None, 5),
        ("price", np.arange(600) ** 2, None, 0),
    ],
    ids=range(11),
)
def test_numbers_are_classes_or_values_only_where_that_is_plain(name, values, answer, classes):
    table, settings = {"a": np.resize(LENGTH, 600), name: values}, f"dataset.target={name}"
    if answer:
        assert asked(table, settings)[1] == f"dataset.regression={answer}"
        settings += f" dataset.regression={answer}"
    assert read(table, settings).classes == classes


def test_a_word_among_a_target_s_values_is_settled_by_one_line():
    table = {"a": WIDTH, "b": ["unknown", *LENGTH[1:]]}
    labels = read(table, asked(table)[1]).arrays["labels"]
    assert labels.tolist() == LENGTH[1:].tolist()


def test_a_target_in_another_unit_is_a_copy():
    table = {"a": WIDTH, "inches": LENGTH / 2.54, "cm": LENGTH}
    assert asked(table, "dataset.target=cm")[1] == "'dataset.ignore=[inches]'"


@pytest.mark.parametrize("name", ["gave up", 'a "b", ${c} \\', "$(x); 'y'", "null", "größe", "7"])
def test_all_doubts_come_at_once_and_the_line_can_be_pasted(bench, name):
    table = {
        "note": FLAG,
        "class": ["Sound.", *STATE[1:]],
        name: np.where(STATE == "sound", "no", "yes"),
        "a": ["broken down", *LENGTH[1:]],
        "colour": COLOUR,
    }
    content = pd.DataFrame(table).to_csv(index=False) + "1,2\n3,4\n"
    message, overrides = asked(content, "dataset.ignore=note dataset.header=true")
    assert "5 things in doubt" in message and all("=" in word for word in shlex.split(overrides))
    source = read(content, f"dataset.header=true {overrides}")
    assert source.classes == 2 and list(source.categories) == ["a", "colour"]
    if name == "7":
        line = "train dataset=csv dataset.path=t.csv dataset.ignore=note dataset.header=true"
        result = bench(line)
        assert result.status == 2 and result.err.splitlines()[-1] == overrides


@pytest.mark.parametrize(
    "table",
    [
        {"a": LENGTH, "colour": COLOUR, "state": STATE},
        {"gender": STATE, "age": LENGTH, "purchased": FLAG},
        {"colour": COLOUR, "a": LENGTH, "quality class": GRADE},
        {"x": FLAG, "y": GRADE, "state": STATE},
        {"name": [f"p{n}" for n in range(60)], "a": LENGTH, "grade": GRADE},
        {"class": GRADE, "a": LENGTH, "label": STATE},
        {"workclass": COLOUR, "sex": STATE, "income": GRADE},
        {"subkind": np.char.add(STATE, COLOUR), "label": STATE},
        {"colour": COLOUR, "a": LENGTH, "flag": FLAG, "state": STATE},
    ],
    ids=range(9),
)
def test_ordinary_tables_ask_nothing(table):
    assert f"Target: column {list(table)[-1]}." in read(table).description


def test_missing_numbers_are_compared_as_numbers():
    table = {"a": [-999.0, *LENGTH[1:]], "b": [9, -999.0, *FLAG[2:]], "y": [*FLAG[:-1], -999.0]}
    settings = "dataset.missing=-999 dataset.categorical=b"
    for options in {}, {"sep": ";", "decimal": ","}:
        source = read(table, f"{settings} dataset.skip_unlabelled=true", **options)
        assert "59 rows" in source.description and "2 missing" in source.description
        assert source.classes == 2
    assert asked(table, settings)[1] == "dataset.skip_unlabelled=true"


def rows(delimiter=","):
    return [
        f"{a}{delimiter}{b}{delimiter}{c}\n" for a, b, c in zip(LENGTH, WIDTH, STATE, strict=True)
    ]


def test_lines_that_only_look_wrong():
    clean = read("".join(rows())).fingerprint
    tabbed = rows("\t")
    tabbed[5] = tabbed[5].replace("\t", "\t\t", 1)
    assert read("".join(tabbed)).fingerprint == clean
    assert read("".join(rows()).replace("sound", "'sound, it is'")).fingerprint == clean
    assert "60 rows" in read("".join([",,sound\n", *rows()[1:]])).description
    assert read("".join(rows()).replace("sound", "'tis").replace("ty", "ty'")).names == [
        "'tis",
        "faulty'",
    ]


def test_encodings():
    table = pd.DataFrame({"prix": [f"£{n % 31}" for n in range(60)], "a": LENGTH, "espèce": STATE})
    text = table.replace({"sound": "chêne", "faulty": "érable"}).to_csv(index=False)
    utf8, windows = read(text), read(text.encode("cp1252"))
    assert utf8.names == windows.names == ["chêne", "érable"] and utf8.arrays["is_numeric"].all()
    assert "dataset.encoding" in windows.description and "encoding" not in utf8.description
    assert read(text.encode("cp850"), "dataset.encoding=cp850").names == utf8.names
    late = "".join(rows()) * 300 + "1,2,érable\n"
    assert read(late).names[-1] == "érable"
    for encoding, problem in ("utf-8", "is not utf-8"), ("utf-9", "is unknown"):
        with pytest.raises(InputError, match=problem):
            read(text.encode("cp1252"), f"dataset.encoding={encoding}")


def test_the_limit_is_on_what_a_file_unpacks_to(monkeypatch):
    Path("t.csv.gz").write_bytes(gzip.compress("".join(rows()).encode() * 99))
    monkeypatch.setattr(table_files, "MAX_BYTES", 9000)
    with pytest.raises(InputError, match="over the limit"):
        read_csv_table(config_of("dataset=csv dataset.path=t.csv.gz").dataset)
