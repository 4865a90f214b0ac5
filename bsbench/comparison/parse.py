"""Turns the overrides of `bsbench compare` into a `ComparisonSpec`."""

import itertools
import math
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import IntervalSweep
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from bsbench.comparison.space import Choices, Range, Space, size_of, values_at
from bsbench.comparison.spec import Candidate, ComparisonSpec, TaskSpec
from bsbench.config.compose import Composer, hydra_text
from bsbench.config.plan import Grid, asked_for, is_for_a_class, launcher_of
from bsbench.config.schema import CustomOptimizer, Job
from bsbench.config.validate import validate, validate_rules
from bsbench.errors import InputError, suggest
from bsbench.runs.reference import stored_optimizers
lazy from bsbench.training.users_optimizer import UsersSpec

MAX_COMBINATIONS = 100
DEFAULT_SUITE = "offline"
TOO_FEW = "List two or more optimizers, as in optimizer=mine.Signum,adamw,sgdm"
DEFAULTS = "scheduler=cosine hydra/launcher=joblib"
NAMES_A_TASK = ("dataset", "model", "task")
OF_THE_COMMAND = (
    "optimizer",
    "output_dir",
    "compare.trials",
    "compare.seeds",
    "compare.baseline",
    "compare.name",
)
# With other keys than these, a suite's tasks are no longer those that rivals are stored for.
LEAVE_THE_TASKS = (
    "optimizer.",
    "compare.",
    "hydra",
    "output_dir",
    "data_dir",
    "trainer.accelerator",
)
WARM_UP_KEYS = {"scheduler.warmup_steps", "scheduler.warmup_epochs"}
INSTEAD_OF_A_LIST = {
    "seed": " Set compare.seeds.",
    **dict.fromkeys(["optimizer.lr", "optimizer.max_lr"], " It is tuned for you."),
}
REFUSED = {
    "experiment": "Name a suite, or one task.",
    "simulations": "Set compare.seeds.",
    "dataset.folds": "A table keeps a fixed fifth for testing.",
    "trainer.error_goal": "Every run takes the whole budget.",
    "trainer.score_test": "Trials never see the test split, and final runs do.",
}


def parse_comparison(composer: Composer, words: Sequence[str]) -> ComparisonSpec:
    asked = _asked_for(composer, words)
    optimizers = list(dict.fromkeys(asked.pop("optimizer", [])))
    if not optimizers:
        raise InputError(TOO_FEW)
    suite = asked.pop("suite", [])
    for key, values in (asked | {"suite": suite}).items():
        may_vary = key.partition(".")[0] in (*NAMES_A_TASK, "trainer", "optimizer")
        if len(values) > 1 and (key in INSTEAD_OF_A_LIST or not may_vary):
            advice = INSTEAD_OF_A_LIST.get(key, "")
            raise InputError(f"{key} takes one value in a comparison.{advice}")

    stored: list[str] = []
    if suite or not asked.keys() & NAMES_A_TASK:
        chosen = _value(composer, suite[0]) if suite else DEFAULT_SUITE
        name, lines = _of_suite(composer, chosen, asked)
        if all(key in NAMES_A_TASK or key.startswith(LEAVE_THE_TASKS) for key in asked):
            stored = stored_optimizers(chosen, lines)
    else:
        name, lines = "", {"": asked}
    tasks = []
    for title, grid in lines.items():
        own = {key: values for key, values in grid.items() if key.startswith("optimizer.")}
        for line in _combinations({key: values for key, values in grid.items() if key not in own}):
            swept = [word for key, word in line.items() if len(grid[key]) > 1]
            try:
                variants = _variants(composer, optimizers, own)
                is_alone = len(variants) == 1 and _value(composer, optimizers[0]) not in stored
                tasks.append(_task(composer, title, swept, line, variants, stored * is_alone))
            except InputError as error:
                raise InputError(f"{error} (task {title})" if title else str(error)) from None
    if len({task.name for task in tasks}) < len(tasks):
        raise InputError("A task is listed twice.")

    first = tasks[0].candidates
    if len(first) < 2:
        raise InputError(TOO_FEW)
    if any(task.candidates.keys() != first.keys() for task in tasks):
        raise InputError("A list of an optimizer's values is for the command, not for one task.")
    names: dict[str, str] = {}  # an optimizer with several variants stands for the first of them
    for row, each in first.items():
        listed = next(word for word in each.job.overrides if word.startswith("optimizer="))
        for alias in row, each.job.config.optimizer.name, _value(composer, listed):
            names.setdefault(alias, row)
    baseline = tasks[0].rules.baseline or ("adamw" if "adamw" in names else list(first)[-1])
    if baseline not in names:
        raise InputError(f"compare.baseline={baseline} is not listed. {suggest(baseline, names)}")
    # What was swept, such as trainer.steps=40, names a task and not the comparison.
    name = name or ", ".join(dict.fromkeys(re.split(r" \S+=", task.name)[0] for task in tasks))
    flags = ["--config-dir", str(composer.config_dir)] if composer.config_dir else []
    launcher = launcher_of(composer, first[names[baseline]].job)
    stored = [each for each in first if each in stored and tasks[0].rules.reference]
    return ComparisonSpec(name, tasks, names[baseline], launcher, [*flags, *words], stored)


def _asked_for(composer: Composer, words: Sequence[str]) -> Grid:
    """Read overrides, with each range moved under `search`, where an option file has it."""
    moved = []
    for word in words:
        key, _, value = word.partition("=")
        if key.lstrip("+").startswith("optimizer.") and composer.parse(word).is_interval_sweep():
            section, _, name = key.replace(".search.", ".").partition(".")
            word = f"{section}.search.{name}={hydra_text(value)}"
        moved.append(word)
    return asked_for(composer, moved)


def _combinations(grid: Grid) -> Iterator[dict[str, str]]:
    if math.prod(map(len, grid.values())) > MAX_COMBINATIONS:
        raise InputError(f"That is over {MAX_COMBINATIONS} tasks or variants. List fewer values.")
    for words in itertools.product(*grid.values()):
        yield dict(zip(grid, words, strict=True))


def _variants(
    composer: Composer, optimizers: list[str], own: Grid
) -> list[tuple[str, dict[str, str]]]:
    """Return a label and overrides for each optimizer, with each value that is listed for it."""
    variants, used, takers = [], set[str](), composer.takers_of_arguments(optimizers)
    for optimizer in optimizers:
        its = {
            key: words
            for key, words in own.items()
            if (optimizer in takers if _is_users(words[0]) else _takes(composer, optimizer, key))
        }
        for chosen in _combinations(its):
            used |= chosen.keys()
            listed = [word.partition(".")[2] for key, word in chosen.items() if len(own[key]) > 1]
            label = [re.sub("=(True|False)$", lambda word: word[0].lower(), w) for w in listed]
            words = {k: f"++{w.lstrip('+')}" if ".search." in k else w for k, w in chosen.items()}
            variants.append((" ".join(label), {"optimizer": optimizer} | words))
    for key in own.keys() - used:
        word = own[key][0].replace(".search.", ".")
        composer.settings([(takers or optimizers)[0], word])  # for its advice
        raise InputError(f"None of these optimizers takes {word}.")
    return variants


def _of_suite(composer: Composer, name: str, asked: Grid) -> tuple[str, dict[str, Grid]]:
    """Return a suite's name and tasks. Naming a data set or a model picks those that have it."""
    shared, tasks = _read_suite(composer, name)
    picks = {key: asked[key] for key in NAMES_A_TASK if key in asked}
    rest = {key: values for key, values in asked.items() if key not in picks}
    lines = {}
    for title, line in tasks.items():
        if wrong := sorted(line.keys() & OF_THE_COMMAND):
            raise InputError(f"suite={name}: {wrong[0]} is for the command, not for one task.")
        line = shared | line
        if all(set(line.get(key, [])) & set(words) for key, words in picks.items()):
            if asked.keys() & {"trainer.epochs", "trainer.steps"}:
                of_budget = ("trainer.epochs", "trainer.steps", "trainer.eval_every")
                line = {key: words for key, words in line.items() if key not in of_budget}
            lines[title] = line | rest
    picked = [word for words in picks.values() for word in words]
    if not lines:
        raise InputError(f"suite={name} has no task with {' and '.join(picked)}.")
    return " ".join([name, *(_value(composer, word) for word in picked)]), lines


def _read_suite(composer: Composer, name: str) -> tuple[Grid, dict[str, Grid]]:
    options = composer.loader.get_group_options("suite")
    if name not in options:
        raise InputError(
            f"There is no suite={name}. {suggest(name, options)} "
            "One of your own is suite/NAME.yaml in a --config-dir."
        )
    try:
        content = dict(composer.read_option("suite", name))
        shared = content.pop("shared", "")
        tasks = content.pop("tasks") if isinstance(content.get("tasks"), dict) else {}
        lines = [shared, *(tasks := tasks | content).values()]
        if not tasks or not all(isinstance(line, str) for line in lines):
            raise ValueError("it must give each task a name and a line, as in `a: dataset=iris`")
        first, *grids = (_asked_for(composer, shlex.split(line)) for line in lines)
    except (HydraException, OmegaConfBaseException, YAMLError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read suite={name}: {' '.join(str(error).split())}.") from None
    return first, dict(zip(map(str, tasks), grids, strict=True))


def _task(
    composer: Composer,
    title: str,
    swept: list[str],
    line: dict[str, str],
    variants: list[tuple[str, dict[str, str]]],
    rivals: list[str],
) -> TaskSpec:
    """Return a task with the listed optimizers, and with `rivals` as they come."""
    added = [("", {"optimizer": f"optimizer={name}"}) for name in rivals]
    variants = [*variants, *added]
    for key in sorted(line.keys() & REFUSED.keys()):
        raise InputError(f"{key} does not apply to a comparison. {REFUSED[key]}")
    line = {key: words[0] for key, words in asked_for(composer, DEFAULTS.split()).items()} | line
    rules = {
        key.removeprefix("compare."): composer.parse(line.pop(key)).value()
        for key in list(line)
        if key.startswith("compare.")
    }
    checked = validate_rules(rules)
    lines = [line | words for _, words in variants]
    composed = [composer.settings(list(each.values()))[0] for each in lines]
    listed = {
        each["optimizer"]: s["optimizer"]["name"] for each, s in zip(lines, composed, strict=True)
    }
    candidates = {}
    for (label, words), own_line, settings in zip(variants, lines, composed, strict=True):
        name = settings["optimizer"]["name"]
        if list(listed.values()).count(name) > 1:  # so each goes by what it was listed as
            name = _value(composer, words["optimizer"])
        if "_target_" in settings["optimizer"]:
            settings["optimizer"]["name"] = name
        candidate = _candidate(composer, own_line, settings, checked.trials > 0)
        is_listed = (label, words) not in added
        candidates[f"{name} {label}".strip()] = replace(candidate, is_listed=is_listed)
    if not title:
        config = next(iter(candidates.values())).job.config
        data = Path(getattr(config.dataset, "path", None) or config.labels["dataset"]).stem
        title = "-".join(filter(None, [data, config.labels["model"]]))
        swept = [w for w in swept if w.partition("=")[0] not in (*NAMES_A_TASK, "dataset.path")]
    return TaskSpec(
        " ".join([title, *swept]), candidates, checked, bool(WARM_UP_KEYS & line.keys())
    )


def _is_users(word: str) -> bool:
    return word.startswith("+") or is_for_a_class(word)


def _takes(composer: Composer, optimizer: str, key: str) -> bool:
    """Return whether an optimizer has a setting."""
    keys = set(composer.settings([optimizer])[0]["optimizer"])
    keys |= CustomOptimizer.model_fields.keys() if "_target_" in keys else set()
    return key.replace(".search.", ".").split(".")[1] in keys


def _candidate(
    composer: Composer, line: dict[str, str], settings: dict[str, Any], may_tune: bool
) -> Candidate:
    overrides = list(line.values())
    if "folds" in settings["dataset"]:
        settings["dataset"]["folds"] = settings["trainer"]["error_goal"] = None
    ranges = _ranges(composer, getattr(validate(settings, "train").optimizer, "search", None) or {})
    if "_target_" in settings["optimizer"]:
        if may_tune:  # an argument that has a range needs no default
            settings["optimizer"] = (
                values_at(ranges, [0.5] * size_of(ranges)) | settings["optimizer"]
            )
        if not composer.names_decay(overrides, settings):
            own = UsersSpec(validate(settings, "train")).with_own_decay()
            settings["optimizer"]["weight_decay"] = own.weight_decay
    job = Job("train", validate(settings, "train"), overrides, names_scheduler=False)
    if _value(composer, line["hydra/launcher"]) not in ("joblib", "basic"):
        job = replace(job, resources=launcher_of(composer, job))
    given = {key.removeprefix("optimizer.") for key in line if key.startswith("optimizer.")}
    pinned = frozenset(key for key in given if f"search.{key}" not in given)
    return Candidate(job, settings, ranges, pinned, may_tune)


def _ranges(composer: Composer, search: dict[str, Any]) -> Space:
    """Read what `search` lists, where a range is written in Hydra's grammar."""
    ranges: Space = {}
    for name, values in search.items():
        if isinstance(values, list):
            ranges[name] = Choices(values)
            continue
        sweep = composer.parse(f"optimizer.{name}={values}").value()
        if not isinstance(sweep, IntervalSweep):
            raise InputError(f"The search of {name} must be a list, or like interval(0.1,0.9).")
        low, high, is_log = sweep.start or 0.0, sweep.end or 0.0, "log" in sweep.tags
        if not (0 if is_log else -math.inf) < low < high < math.inf:
            advice = "It must rise, and lie above 0 if it is logarithmic."
            raise InputError(f"{values} is no range for {name}. {advice}")
        ranges[name] = Range(low, high, is_log)
    return ranges


def _value(composer: Composer, word: str) -> str:
    return str(composer.parse(word).value())
