"""Read a user's table, and decide which of its columns are features."""

import itertools
import re

import numpy as np
from numpy.typing import NDArray

from bsbench.config.schema import CsvData
from bsbench.data.questions import Questions
from bsbench.data.sources import Source, describe_target
from bsbench.data.table_columns import Column, Table
from bsbench.data.table_files import read_table
from bsbench.data.table_target import default_target, read_labels
from bsbench.data.user_files import some_of

MAX_ENCODED_CELLS = 500_000_000
MIN_ROWS_TO_JUDGE = 20  # with fewer, any pattern may be chance
ID_NAME = re.compile(r"(?i:(.*[ _.-])?(id|index|key|uuid)|(row|no|nr|#)\.?)|.*[a-z]I[dD]")
INDEX_NAME = re.compile(r"(Unnamed: \d+(\.\d+)?)?")  # pandas and R give an index no name


def read_csv_table(config: CsvData) -> Source:
    questions = Questions(config)
    table = read_table(config, questions)
    ignored, kept = set(map(table.find, config.ignore)), set(map(table.find, config.keep))
    categorical = table.declared | set(map(table.find, config.categorical))
    positions = np.flatnonzero((table.cells != "").any(axis=0)).tolist()
    unnamed = itertools.takewhile(lambda n: INDEX_NAME.fullmatch(table.header[n]), positions)
    ignored |= set(unnamed if table.header else ()) - kept
    left_out = [table.names[position] for position in sorted(ignored)]
    positions = [position for position in positions if position not in ignored]
    if config.target is not None:
        target = table.find(config.target)
    elif not positions:
        raise questions.error("every column is left out.")
    else:
        target = positions[-1] if config.regression else default_target(table, positions)
    labels, classes = read_labels(table, target, target in categorical)

    features, kinds, categories, width = list[NDArray](), [], dict[str, list[str]](), 0
    for position in filter(lambda position: position != target, positions):
        column = table.column(position)
        is_numeric = column.is_numeric and position not in categorical
        values, names = table.numbers(column) if is_numeric else None, list[str]()
        if position not in kept and _is_id(table, column, values, is_first=not features):
            left_out.append(f"{column.name} (an ID)")
            continue
        if values is None:
            values, names = table.categories(column, "merge_categories")
        if position not in kept and _is_copy(values, labels):
            questions.ask(
                f"column {column.name} is the target, {table.names[target]}, in other words. "
                "List it in dataset.ignore, or in dataset.keep.",
                ignore=[table.key(column)],
            )
        features.append(values)
        kinds.append(is_numeric)
        is_taken = column.name in categories
        categories[f"{column.name} ({position + 1})" if is_taken else column.name] = names
        if (width := width + (len(names) or 1)) * len(labels) > MAX_ENCODED_CELLS:
            raise questions.error(
                f"with column {column.name}, the encoded table passes {MAX_ENCODED_CELLS:,} "
                "cells. Leave columns out with dataset.ignore."
            )
    if not features:
        raise questions.error(f"no feature is left, with {some_of(left_out)} left out.")
    questions.check()

    cells = np.column_stack(features)
    arrays = {"features": cells, "labels": labels, "is_numeric": np.array(kinds)}
    lines = [
        f"Read {config.path.name}: {len(labels):,} rows, {sum(kinds)} numeric and "
        f"{kinds.count(False)} text features, {np.isnan(cells).sum():,} missing values.",
        f"Target: column {table.names[target]}. {describe_target(labels, classes)}",
        "" if table.header else "There is no header; columns go by number from 1.",
        f"Columns left out: {some_of(left_out)}." if left_out else "",
        *table.remarks,
    ]
    return Source(arrays, len(classes), "\n".join(filter(None, lines)), classes, categories)


def _is_id(table: Table, column: Column, numbers: NDArray | None, is_first: bool) -> bool:
    """Return whether a column plainly only tells the rows apart, and ask if it may."""
    rows = len(column.codes)
    distinct = len(column.values) / rows
    if distinct <= 0.5 or (numbers is not None and np.any(numbers % 1)):
        return False
    if ID_NAME.fullmatch(column.name):
        return True
    if distinct < 0.9 or rows < MIN_ROWS_TO_JUDGE:
        return False
    if numbers is None or (distinct == 1 and np.ptp(numbers) == rows - 1):
        return True
    if is_first and (column.name.isdigit() or np.all(np.diff(numbers) > 0)):
        table.questions.ask(
            f"column {column.name} could be an ID: whole numbers that hardly repeat. "
            "List it in dataset.ignore or in dataset.keep.",
            ignore=[table.key(column)],
        )
        return True
    return False


def _is_copy(feature: NDArray, labels: NDArray) -> bool:
    """Return whether a feature is the target with renamed classes, or in another unit."""
    known = ~np.isnan(feature)
    if known.sum() < max(MIN_ROWS_TO_JUDGE, len(labels) / 2):
        return False
    feature, labels = feature[known], labels[known]
    if labels.dtype.kind == "f":
        varies = np.ptp(feature) > 0 and np.ptp(labels) > 0
        return bool(varies and abs(np.corrcoef(feature, labels)[0, 1]) > 1 - 1e-6)
    by_class = np.full(labels.max() + 1, np.nan)
    by_class[labels] = feature
    names = by_class[~np.isnan(by_class)]
    return bool((by_class[labels] == feature).all()) and 1 < len(names) == len(set(names))
