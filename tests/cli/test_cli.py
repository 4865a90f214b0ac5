import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf
from support import config_of, jobs_of, runs_in

from bsbench.cli import usage
from bsbench.config.compose import Composer
from bsbench.errors import InputError

TORCH_FREE = """
import sys
from bsbench.cli import main
for line in ["--help", "train --help", "train optimizer=adm", "train trainer.epochs=0", "runs ."]:
    main(line.split())
assert "torch" not in sys.modules
"""
LIBRARY_ALONE = """
import sys, bsbench.optim
assert not {"hydra", "pandas"} & set(sys.modules)
"""
DIGITS = """
import sys
from bsbench.cli import main
assert main(["train", "optimizer=adam", "trainer.epochs=1"]) == 0
assert not {"sklearn", "scipy", "pandas", "numba", "matplotlib"} & set(sys.modules)
"""


@pytest.mark.parametrize("script", [TORCH_FREE, LIBRARY_ALONE, DIGITS], ids=range(3))
def test_imports_stay_light(script):
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize(
    "line, advice",
    [
        ("trian", "Did you mean train?"),
        ("train --multirn", "--multirun"),
        ("train optimizer=adm", "Did you mean adam?"),
        ("train optimiser=adam", "Did you mean optimizer?"),
        ("train trainer.epoch=3", "Did you mean trainer.epochs?"),
        ("train +trainer.epoch=3", "Did you mean trainer.epochs?"),
        ("train epochs=3", "trainer.epochs"),
        ("train trainer.epochs=0", "greater than 0"),
        ("train optimizer.lr=abc", "optimizer.lr=abc"),
        ("train optimizer.schedule=lineer", "Did you mean linear?"),
        ("train optimizer.min_lr=1 optimizer.max_lr=0.1", "must not exceed"),
        ("train optimizer=pr optimizer.lr=1", "for optimizer=pr"),
        ("train dataset=iris model=lstm", "cannot be trained on dataset=iris"),
        ("train dataset=mnist trainer.accelerator=cuda", "trainer.accelerator=cpu"),
        ("train simulations=5", "tables"),
        ("train dataset=iris dataset.folds=151", "150 rows"),
        ("train seed=0,1", "Add -m"),
        ("train -m seed=0,1 trainer.epochs=1,-1", "trainer.epochs=-1"),
        ("train -m experiment=cg-ucy", "Did you mean cg-uci?"),
        ("train hydra/launcher=slurm trainer.devices=all", "a GPU count"),
        ("train hydra.run.dir=here", "Set output_dir"),
        ("train -m hydra.sweep.dir=here", "Set output_dir"),
        ("train +hydra.job.env_set.A=1", "Export the variable"),
        ("train +hydra.callbacks.mine._target_=mine.Callback", "would ignore hydra.callbacks"),
        ("train -m hydra/sweeper=optuna", "List the values"),
        ("train -m +hydra.sweeper.params.seed=1", "would ignore hydra.sweeper"),
        ("train +dataset._target_=x", "task=mine.MyTask"),
        ("train task=mine.Sine dataset=mnist", "not both"),
        ("train trainer.epochs=null", "needs a budget"),
        ("download mnsit", "Did you mean mnist?"),
        ("runs nowhere", "not a folder"),
    ],
)
def test_mistakes_get_one_line(bench, line, advice):
    assert advice in bench.refusal(line)
    assert not any(run.summary["status"] == "finished" for run in runs_in())


@pytest.mark.parametrize("path", ["données (2)/a=b", "a,b"])
def test_quoting_advice_works_as_printed(bench, path):
    advice = bench.refusal(f"train {shlex.quote(f'output_dir={path}')}").rpartition(": ")[2]
    assert config_of(advice).output_dir.as_posix().endswith(path)


@pytest.mark.parametrize(
    "line, dataset, model, epochs",
    [
        ("", "digits", "mlp", 30),
        ("model=senet34", "cifar10", "senet34", 125),
        ("model=lstm", "ptb", "lstm", 125),
        ("dataset=ptb trainer.epochs=2", "ptb", "lstm", 2),
        ("dataset=cifar100", "cifar100", "resnet34", 125),
        ("dataset=mnist model=cnn", "mnist", "cnn", 75),
        ("dataset=yeast", "yeast", "mlp", 2000),
    ],
)
def test_naming_one_of_a_pair_is_enough(line, dataset, model, epochs):
    config = config_of(line)
    assert (config.dataset.name, config.model.name, config.trainer.epochs) == (
        dataset,
        model,
        epochs,
    )


def test_recipes():
    assert config_of("dataset=cifar100 optimizer=sgdm").optimizer.lr == 0.3
    assert config_of("dataset=cifar100 optimizer=sgdm optimizer.lr=2").optimizer.lr == 2
    assert config_of("model=resnet34 optimizer=adam").optimizer.weight_decay == 5e-4
    assert [job.config.optimizer.lr for job in jobs_of("dataset=ptb optimizer=sgd,sgdm")] == [50, 5]
    assert config_of("optimizer=adamw").optimizer.weight_decay == 0.01
    tables = jobs_of("dataset=iris,diabetes,sonar,yeast,ecoli")
    assert [
        (j.config.model.hidden, j.config.dataset.folds, j.config.trainer.error_goal) for j in tables
    ] == [([7], 10, 0.01), ([4, 4], 10, 0.14), ([24], 3, 0.1), ([16], 10, 0.05), ([16], 4, 0.02)]


def test_cfg_prints_the_resolved_config_and_runs_nothing(bench):
    printed = yaml.safe_load(bench("train dataset=ptb optimizer=sgd --cfg job").out)
    assert (printed["optimizer"]["lr"], printed["trainer"]["clip_norm"]) == (50, 0.25)
    assert not runs_in()


@pytest.mark.parametrize(
    "line",
    [
        "optimizer.betas=[0.5,0.6] seed=3",
        "+optimizer.a.b=1 ++optimizer.a.c=2 ++seed=4",
        "+trainer.clip_norm=2 +trainer={epochs:2}",
        "~trainer.workers ~seed",
        "~optimizer.eps=1e-8 ~force",
        "~seed=7",
        "+seed=1",
        "sede=1",
        "seed@x=1",
    ],
)
def test_values_are_overridden_as_hydra_does_it(line):
    composer = Composer()
    try:
        expected = composer.compose(line.split())
    except InputError:
        with pytest.raises(InputError):
            composer.settings(line.split())
    else:
        keys = [key for key in expected if key != "hydra"]
        plain = OmegaConf.to_container(OmegaConf.masked_copy(expected, keys), resolve=True)
        assert composer.settings(line.split())[0] == plain


def test_hydras_own_settings_are_printed(bench):
    printed = yaml.safe_load(bench("train hydra/launcher=slurm --cfg hydra --resolve").out)
    assert list(printed) == ["hydra"] and printed["hydra"]["launcher"]["mem_gb"] == 16


def test_help_imports_no_heavy_library():
    script = "import sys, bsbench.cli as c; c.main(['--help']); sys.exit(' '.join(sys.modules))"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "bsbench.cli" in loaded
    assert not {"torch", "pandas", "hydra", "matplotlib"} & set(loaded.split())


def test_examples_in_the_help_are_valid(bench, write_code):
    write_code(mine="from torch.optim import SGD as Signum\nclass Sine: ...\n")
    lines = (usage.TRAIN + usage.RANGE_TEST).splitlines()
    examples = [line.removeprefix("  bsbench ") for line in lines if line.startswith("  bsbench ")]
    for example in examples:
        assert bench(f"{example} --cfg job").status == 0, example


@pytest.mark.parametrize(
    "typed, offered",
    [("bsbench tr", "train"), ("bsbench train optimizer=ams", "optimizer=amsgrad")],
)
def test_completion(bench, monkeypatch, typed, offered):
    monkeypatch.setitem(os.environ, "COMP_LINE", typed)
    assert bench("-sc query=bash").out.split() == [offered]


@pytest.mark.parametrize(
    "name, jobs",
    {
        "bsadam-mnist": 14,
        "bsadam-cifar10": 12,
        "bsadam-cifar100": 12,
        "bsadam-ptb": 8,
        "bsadam-schedules": 3,
        "bsadam-ablation": 14,
        "bsadam-tuning model=mlp": 19,
        "cg-uci optimizer=pr": 10,
        "cross-uci dataset=yeast": 10,
    }.items(),
)
def test_experiments(name, jobs):
    assert len(jobs_of(f"experiment={name} seed=0")) == jobs


def test_overrides_scale_an_experiment_down_and_pick_its_rows():
    jobs = jobs_of("experiment=bsadam-cifar100 model=resnet34 optimizer=sgdm trainer.epochs=2")
    assert [(j.config.optimizer.lr, j.config.trainer.epochs, j.config.seed) for j in jobs] == [
        (0.3, 2, seed) for seed in range(3)
    ]


def test_experiment_takes_hydras_usual_plus():
    assert len(jobs_of("+experiment=bsadam-schedules")) == 9


def test_hydra_settings_in_a_file_are_refused_too(bench):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_text("# @package _global_\nhydra: {run: {dir: here}}")
    assert "Set output_dir" in bench.refusal("train --config-dir conf experiment=mine")


@pytest.mark.parametrize("command", ["train -m optimizer=adam seed=0,1 trainer.epochs=1", "runs ."])
def test_closed_pipe_ends_the_output_and_not_the_work(command):
    reader, writer = os.pipe()
    os.close(reader)
    program = [sys.executable, "-m", "bsbench", *command.split()]
    assert subprocess.run(program, stdout=writer, stderr=writer, check=False).returncode == 0
    assert [run.summary["status"] for run in runs_in()] == ["finished"] * 2 * ("train" in command)
