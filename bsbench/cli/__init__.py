"""Subcommands and exit statuses. Imports are lazy, so that help and config errors are quick."""

import argparse
import os
import re
import sys
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn
lazy from importlib.metadata import version

lazy import yaml

from bsbench import interrupts
from bsbench.cli import usage
from bsbench.errors import InputError, RunError, suggest
from bsbench.progress import outliving_pipes
lazy from bsbench.cli.sweep import run_plan
lazy from bsbench.comparison.parse import parse_comparison
lazy from bsbench.comparison.run import run_comparison
lazy from bsbench.config.compose import Composer
lazy from bsbench.config.plan import make_plan
lazy from bsbench.config.schema import Command
lazy from bsbench.config.validate import default_data_dir
lazy from bsbench.data.catalog import READERS, read_source
lazy from bsbench.launch.devices import torchrun_size
lazy from bsbench.launch.ranks import follow_torchrun, leave_torchrun
lazy from bsbench.processes import server_context
lazy from bsbench.report.write import write_report
lazy from bsbench.runs.outcome import list_runs
lazy from bsbench.training.users_optimizer import UsersSpec

DEFAULT_RUNS = Path("results/runs")
GROUPS = ("dataset", "model", "optimizer", "scheduler", "experiment")


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, **options: Any) -> None:
        super().__init__(
            prog=f"bsbench {command}",
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            **options,
        )

    def error(self, message: str) -> NoReturn:
        if flag := re.match(r"unrecognized arguments: (-[^\s=]+)", message):
            raise InputError(
                f"Unknown option {flag[1]}. {suggest(flag[1], self._option_string_actions)}"
            )
        raise InputError(f"{message}. See `{self.prog} --help`.")


@outliving_pipes()
def main(arguments: Sequence[str] | None = None) -> int:
    interrupts.stop_on_signals()
    try:
        return _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except BaseException as error:
        if interrupts.received is not None:  # whichever exception that turned into on its way
            print("Interrupted. Run the same command to resume.", file=sys.stderr)
            return 128 + interrupts.received
        if not isinstance(error, InputError | RunError):
            raise
        print(f"bsbench: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1


def _dispatch(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(usage.OVERVIEW, end="")
        return 0 if arguments else 2
    command, *rest = arguments
    if command == "--version":
        print(f"bsbench {version('bsbench')}")
        return 0
    if command in ("-sc", "--shell-completion"):
        return _complete(rest)
    if command not in COMMANDS:
        advice = "Did you mean train?" if "=" in command else suggest(command, COMMANDS)
        raise InputError(f"Unknown command {command}. {advice}")
    return COMMANDS[command](rest)


def _run_jobs(command: Command, description: str, arguments: list[str]) -> int:
    parser = Parser(command, description, add_help=False)
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="an option or a setting")
    add("-h", "--help", action="store_true", help="show this help")
    add("-m", "--multirun", action="store_true", help="sweep over values written as a,b,c")
    add("-c", "--cfg", choices=["job", "hydra", "all"], help="print the config and stop")
    add("--resolve", action="store_true", help="with --cfg hydra or all: resolve references")
    add("-cd", "--config-dir", type=Path, metavar="DIR", help="a folder with options of your own")
    add("-sc", "--shell-completion", action="store_true", help="install=bash prints the script")
    options = parser.parse_intermixed_args(arguments)
    if options.shell_completion:
        return _complete(options.overrides)

    composer = Composer(options.config_dir)
    if options.help:
        print(f"{parser.format_help()}\ngroups:")
        for group in GROUPS:
            names = [name for name in composer.loader.get_group_options(group) if name != "task"]
            line = f"  {group}: {', '.join(names)}"
            print(textwrap.fill(line, 80, subsequent_indent="    ", break_on_hyphens=False))
        print(f"\n{usage.COMMON_KEYS}", end="")
        return 0

    plan = make_plan(composer, command, options.overrides, options.multirun)
    if options.cfg == "job":
        jobs = [
            UsersSpec(job.config).settled(job, by_class=True)
            if hasattr(job.config.optimizer, "target")
            else job
            for job in plan.jobs
        ]
        print(yaml.safe_dump_all([job.config.plain() for job in jobs], sort_keys=False), end="")
    elif options.cfg:
        print(composer.as_yaml(plan.jobs[0].overrides, options.cfg == "hydra", options.resolve))
    elif torchrun_size() and os.environ["RANK"] != "0":
        follow_torchrun()
    else:
        status = run_plan(plan, options.config_dir)
        if torchrun_size():
            leave_torchrun(status)
        return status
    return 0


def _compare(arguments: list[str]) -> int:
    parser = Parser("compare", usage.COMPARE, epilog=usage.COMPARE_KEYS)
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="an option or a setting")
    add("-cd", "--config-dir", type=Path, metavar="DIR", help="a folder with options of your own")
    add("-m", "--multirun", action="store_true", help=argparse.SUPPRESS)  # a habit from sweeps
    options = parser.parse_intermixed_args(arguments)

    server_context()  # so that the workers' imports and this process's go on side by side
    spec = parse_comparison(Composer(options.config_dir), options.overrides)
    result, verdict = run_comparison(spec)
    print(verdict)
    return 1 if result.has_errors else 0


def _complete(arguments: list[str]) -> int:
    if not arguments or not re.fullmatch(
        r"(install|uninstall|query)=(bash|zsh|fish)", arguments[0]
    ):
        raise InputError('For completion, run: eval "$(bsbench -sc install=bash)"')
    if arguments[0].startswith("query="):
        _, command, space, rest = re.findall(
            r"\s*(\S*)\s*(\S*)(\s*)(.*)", os.environ.get("COMP_LINE", "")
        )[0]
        if not space:
            print(" ".join(name for name in COMMANDS if name.startswith(command)))
        if not space or command not in ("compare", "train", "lr-range-test"):
            return 0
        os.environ["COMP_LINE"] = f"bsbench {rest}"  # Hydra knows nothing of subcommands
    Composer().complete(*arguments[0].split("="))
    return 0


def _runs(arguments: list[str]) -> int:
    parser = Parser("runs", "List every run below a folder, with its status and result.")
    parser.add_argument("dir", nargs="?", type=Path, default=DEFAULT_RUNS, help="%(default)s")
    folder = parser.parse_args(arguments).dir

    print(list_runs(folder))
    return 0


def _report(arguments: list[str]) -> int:
    parser = Parser("report", usage.REPORT)
    parser.add_argument("dir", nargs="?", type=Path, default=DEFAULT_RUNS, help="%(default)s")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: DIR/report")
    parser.add_argument("--target", type=float, metavar="SCORE", help="for the time to reach it")
    options = parser.parse_args(arguments)

    print(write_report(options.dir, options.out or options.dir / "report", options.target))
    return 0


def _download(arguments: list[str]) -> int:
    parser = Parser(
        "download",
        "Fetch and check data sets, for nodes without a network.\n\n"
        "example:\n  bsbench download mnist cifar10 data_dir=/shared/data",
    )
    parser.add_argument("names", nargs="+", metavar="NAME", help="a data set, or data_dir=DIR")
    words = parser.parse_args(arguments).names

    folders = [word.removeprefix("data_dir=") for word in words if word.startswith("data_dir=")]
    names = [word for word in words if not word.startswith("data_dir=")]
    data_dir = Path(folders[-1] if folders else default_data_dir())
    for name in names or ["(none)"]:
        if name not in READERS:
            raise InputError(f"There is no data set {name}. {suggest(name, READERS)}")
    for name in names:
        read_source(name, data_dir.expanduser())
        print(f"{name} is ready for data_dir={data_dir}")
    return 0


COMMANDS: dict[str, Callable[[list[str]], int]] = {
    "compare": _compare,
    "train": partial(_run_jobs, "train", usage.TRAIN),
    "lr-range-test": partial(_run_jobs, "lr-range-test", usage.RANGE_TEST),
    "report": _report,
    "runs": _runs,
    "download": _download,
}
