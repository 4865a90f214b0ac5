"""Turns the overrides of `bsbench compare` into a `ComparisonSpec`."""

import itertools
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from bsbench.comparison.spec import Candidate, ComparisonSpec, TaskSpec
from bsbench.config.compose import Composer
from bsbench.config.plan import MAX_JOBS, Grid, asked_for, launcher_of
from bsbench.config.schema import CustomOptimizer, Job
from bsbench.config.validate import validate, validate_rules
from bsbench.errors import InputError, suggest
lazy from bsbench.training.users_optimizer import UsersSpec

DEFAULT_SUITE = "offline"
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
    asked = asked_for(composer, words)
    optimizers = list(dict.fromkeys(asked.pop("optimizer", [])))
    if len(optimizers) < 2:
        raise InputError("List two or more optimizers, as in optimizer=mine.Signum,adamw,sgdm")
    suite = asked.pop("suite", [])
    for key, values in (asked | {"suite": suite}).items():
        if len(values) > 1 and key.partition(".")[0] not in (*NAMES_A_TASK, "trainer"):
            advice = INSTEAD_OF_A_LIST.get(key, "")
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

    first = tasks[0].candidates
    names = {each: each for each in first}
    names |= zip((_value(composer, word) for word in optimizers), first, strict=True)
    baseline = tasks[0].rules.baseline or ("adamw" if "adamw" in names else list(first)[-1])
    if baseline not in names:
        raise InputError(f"compare.baseline={baseline} is not listed. {suggest(baseline, names)}")
    # What was swept, such as trainer.steps=40, names a task and not the comparison.
    name = name or ", ".join(dict.fromkeys(re.split(r" \S+=", task.name)[0] for task in tasks))
    flags = ["--config-dir", str(composer.config_dir)] if composer.config_dir else []
    launcher = launcher_of(composer, first[names[baseline]].job)
    return ComparisonSpec(name, tasks, names[baseline], launcher, [*flags, *words])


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
        first, *grids = (asked_for(composer, shlex.split(line)) for line in lines)
    except (HydraException, OmegaConfBaseException, YAMLError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read suite={name}: {' '.join(str(error).split())}.") from None
    return first, dict(zip(map(str, tasks), grids, strict=True))


def _task(
    composer: Composer, title: str, swept: list[str], line: dict[str, str], optimizers: list[str]
) -> TaskSpec:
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
    checked = validate_rules(rules)
    lines = [
        line | {"optimizer": word} | theirs for word, theirs in zip(optimizers, taken, strict=True)
    ]
    composed = [composer.settings(list(each.values()))[0] for each in lines]
    names, candidates = [settings["optimizer"]["name"] for settings in composed], {}
    for own_line, settings in zip(lines, composed, strict=True):
        optimizer = settings["optimizer"]
        name = optimizer["name"]
        if names.count(name) > 1:  # so each goes by what it was listed as
            name = _value(composer, own_line["optimizer"])
        if "_target_" in optimizer:
            optimizer["name"] = name
        candidates[name] = _candidate(composer, own_line, settings)
    if not title:
        config = next(iter(candidates.values())).job.config
        data = Path(getattr(config.dataset, "path", None) or config.labels["dataset"]).stem
        title = "-".join(filter(None, [data, config.labels["model"]]))
        swept = [w for w in swept if w.partition("=")[0] not in (*NAMES_A_TASK, "dataset.path")]
    return TaskSpec(
        " ".join([title, *swept]), candidates, checked, bool(WARM_UP_KEYS & line.keys())
    )


def _taken(composer: Composer, optimizer: str, overrides: dict[str, str]) -> dict[str, str]:
    """Return the overrides that suit an optimizer. One with a plus is for the user's classes."""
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


def _candidate(composer: Composer, line: dict[str, str], settings: dict[str, Any]) -> Candidate:
    overrides = list(line.values())
    if "folds" in settings["dataset"]:
        settings["dataset"]["folds"] = settings["trainer"]["error_goal"] = None
    if "_target_" in settings["optimizer"]:
        _keep_own_decay(composer, overrides, settings)
    job = Job("train", validate(settings, "train"), overrides, names_scheduler=False)
    if _value(composer, line["hydra/launcher"]) not in ("joblib", "basic"):
        job = replace(job, resources=launcher_of(composer, job))
    given = {key.removeprefix("optimizer.") for key in line if key.startswith("optimizer.")}
    return Candidate(job, settings, frozenset(k for k in given if f"search.{k}" not in given))


def _keep_own_decay(composer: Composer, overrides: list[str], settings: dict[str, Any]) -> None:
    """Start a user's class from its own weight decay, as the recipe's may be of the other kind."""
    marked, _ = composer.settings([*overrides, "recipe.weight_decay=-1"])
    if marked["optimizer"]["weight_decay"] == -1:  # nobody has set another
        spec = UsersSpec(validate(settings, "train"))
        own = spec.own_defaults.get("weight_decay")
        if own or "weight_decay" not in spec.signature.accepted:
            settings["optimizer"]["weight_decay"] = own


def _value(composer: Composer, word: str) -> str:
    return str(composer.parse(word).value())
