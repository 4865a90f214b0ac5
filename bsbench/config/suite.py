"""Turning the command line of `bsbench compare` into its tasks, each with every optimizer."""

import itertools
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from bsbench.config.compose import Composer
from bsbench.config.plan import MAX_JOBS, Grid, asked_for, launcher_of
from bsbench.config.schema import CustomOptimizer, Job, Rules
from bsbench.config.validate import validate, validate_rules
from bsbench.errors import InputError, suggest

DEFAULT_SUITE = "offline"
DEFAULTS = "scheduler=cosine hydra/launcher=joblib"
NAMES_A_TASK = ("dataset", "model", "task")
OF_THE_COMMAND = ("optimizer", "output_dir", "compare.trials", "compare.seeds", "compare.baseline")
REFUSED = {
    "experiment": "Name a suite, or one task.",
    "simulations": "Set compare.seeds.",
    "dataset.folds": "A table keeps a fixed fifth for testing.",
    "trainer.error_goal": "Every run takes the whole budget.",
    "trainer.score_test": "Trials never see the test split, and final runs do.",
}


@dataclass(frozen=True)
class Candidate:
    """An optimizer on a task, before any tuning."""

    listed_as: str
    settings: dict[str, Any]  # composed, and not yet checked
    given: frozenset[str]  # the keys that the user or the suite has set
    follows_recipe: bool  # in its weight decay
    job: Job


@dataclass(frozen=True)
class SuiteTask:
    name: str
    rules: Rules
    candidates: list[Candidate]


@dataclass(frozen=True)
class Request:
    name: str
    command: list[str]  # its arguments, as they were typed
    tasks: list[SuiteTask]
    baseline: int  # its place among the optimizers
    launcher: dict[str, Any]


def read_request(composer: Composer, words: Sequence[str]) -> Request:
    asked = asked_for(composer, words)
    optimizers = list(dict.fromkeys(asked.pop("optimizer", [])))
    if len(optimizers) < 2:
        raise InputError("List two or more optimizers, as in optimizer=mine.Signum,adamw,sgdm")
    suite = asked.pop("suite", [])
    for key, values in (asked | {"suite": suite}).items():
        if len(values) > 1 and key.partition(".")[0] not in (*NAMES_A_TASK, "trainer"):
            advice = " Set compare.seeds." * (key == "seed")
            advice += " It is tuned for you." * (key in ("optimizer.lr", "optimizer.max_lr"))
            raise InputError(f"{key} takes one value in a comparison.{advice}")

    if suite or not asked.keys() & NAMES_A_TASK:
        name = _value(composer, suite[0]) if suite else DEFAULT_SUITE
        name, lines = _of_suite(composer, name, asked)
    else:
        name, lines = "", {"": asked}
    tasks = []
    for title, grid in lines.items():
        for overrides in itertools.islice(itertools.product(*grid.values()), MAX_JOBS):
            line = dict(zip(grid, overrides, strict=True))
            swept = [word for key, word in line.items() if len(grid[key]) > 1]
            try:
                tasks.append(_task(composer, title, swept, line, optimizers))
            except InputError as error:
                raise InputError(f"{error} (task {title})" if title else str(error)) from None
    if len({task.name for task in tasks}) < len(tasks):
        raise InputError("A task is listed twice.")

    flags = ["--config-dir", str(composer.config_dir)] if composer.config_dir else []
    return Request(
        name or ", ".join(task.name for task in tasks),
        [*flags, *words],
        tasks,
        _baseline(tasks[0]),
        launcher_of(composer, tasks[0].candidates[0].job),
    )


def _of_suite(composer: Composer, name: str, asked: Grid) -> tuple[str, dict[str, Grid]]:
    """Its lines under the command line. Naming a data set or a model picks those that have it."""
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
        first, *grids = (asked_for(composer, shlex.split(line)) for line in lines)
    except (HydraException, OmegaConfBaseException, YAMLError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read suite={name}: {' '.join(str(error).split())}.") from None
    return first, dict(zip(map(str, tasks), grids, strict=True))


def _task(
    composer: Composer, title: str, swept: list[str], line: dict[str, str], optimizers: list[str]
) -> SuiteTask:
    for key in sorted(line.keys() & REFUSED.keys()):
        raise InputError(f"{key} does not apply to a comparison. {REFUSED[key]}")
    line = {key: words[0] for key, words in asked_for(composer, DEFAULTS.split()).items()} | line
    rules = {
        key.removeprefix("compare."): composer.parse(line.pop(key)).value()
        for key in list(line)
        if key.startswith("compare.")
    }
    own = {key: line.pop(key) for key in list(line) if key.startswith("optimizer.")}
    taken = [_taken(composer, optimizer, own) for optimizer in optimizers]
    for key in own.keys() - set().union(*taken):
        users = (o for o in optimizers if _taken(composer, o, {key: "+"}))
        composer.settings([*line.values(), next(users, optimizers[0]), own[key]])  # for its advice
        raise InputError(f"None of these optimizers takes {own[key]}.")
    candidates = _with_distinct_names(
        [
            _candidate(composer, line | {"optimizer": optimizer} | theirs)
            for optimizer, theirs in zip(optimizers, taken, strict=True)
        ]
    )
    if not title:
        config = candidates[0].job.config
        data = Path(getattr(config.dataset, "path", None) or config.labels["dataset"]).stem
        title = "-".join(filter(None, [data, config.labels["model"]]))
        swept = [w for w in swept if w.partition("=")[0] not in (*NAMES_A_TASK, "dataset.path")]
    return SuiteTask(" ".join([title, *swept]), validate_rules(rules), candidates)


def _taken(composer: Composer, optimizer: str, overrides: dict[str, str]) -> dict[str, str]:
    """Those for a setting that it has. One with a plus is an argument of the user's class."""
    if not overrides:
        return {}
    keys = set(composer.compose([optimizer]).optimizer)
    is_users = "_target_" in keys
    keys |= CustomOptimizer.model_fields.keys() if is_users else set()
    taken = {}
    for key, word in overrides.items():
        setting = key.removeprefix("optimizer.").removeprefix("search.").partition(".")[0]
        if is_users if word.startswith("+") else setting in keys:
            taken[key] = f"++{word.lstrip('+')}" if key.startswith("optimizer.search") else word
    return taken


def _candidate(composer: Composer, line: dict[str, str]) -> Candidate:
    overrides = list(line.values())
    settings, _ = composer.settings(overrides)
    if "folds" in settings["dataset"]:
        settings["dataset"]["folds"] = settings["trainer"]["error_goal"] = None
    job = Job("train", validate(settings, "train"), overrides, names_scheduler=False)
    if _value(composer, line["hydra/launcher"]) not in ("joblib", "basic"):
        job = replace(job, resources=launcher_of(composer, job))
    marked, _ = composer.settings([*overrides, "recipe.weight_decay=-1"])
    follows = marked["optimizer"]["weight_decay"] == -1
    return Candidate(_value(composer, line["optimizer"]), settings, frozenset(line), follows, job)


def _with_distinct_names(candidates: list[Candidate]) -> list[Candidate]:
    names = [candidate.settings["optimizer"]["name"] for candidate in candidates]
    for name, candidate in zip(names, candidates, strict=True):
        if names.count(name) > 1 and "_target_" in candidate.settings["optimizer"]:
            candidate.settings["optimizer"]["name"] = candidate.listed_as
    return candidates


def _baseline(task: SuiteTask) -> int:
    places = {c.settings["optimizer"]["name"]: n for n, c in enumerate(task.candidates)}
    places |= {candidate.listed_as: n for n, candidate in enumerate(task.candidates)}
    wanted = task.rules.baseline
    if wanted is None:
        return places.get("adamw", len(task.candidates) - 1)
    if wanted not in places:
        raise InputError(f"compare.baseline={wanted} is not listed. {suggest(wanted, places)}")
    return places[wanted]


def _value(composer: Composer, word: str) -> str:
    return str(composer.parse(word).value())
