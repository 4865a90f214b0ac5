"""The text of --help."""

OVERVIEW = """\
usage: bsbench COMMAND [arguments]

Compare neural-network optimizers.

commands:
  compare optimizer=A,B [KEY=VALUE]   tune everybody, run fresh seeds, and give a verdict
  train [KEY=VALUE ...] [-m]          one run, or a sweep
  lr-range-test [KEY=VALUE ...] [-m]  the range test's curve, its plot and Bsadam's bounds
  report [DIR] [--out DIR]            tables, figures and one HTML page
  runs [DIR]                          every run with its status and result
  download NAME...                    fetch data ahead of time

examples:
  bsbench compare optimizer=bsadam,adamw,sgdm
  bsbench train                       Bsadam on the offline digits set
  bsbench train -m optimizer=bsadam,sgdm,adam seed=0,1,2
  bsbench report

`bsbench COMMAND --help` says more. For bash completion: eval "$(bsbench -sc install=bash)"
"""

COMPARE = """\
Tune every optimizer for every seed, with the same number of trials on validation
data, and say which is better than the baseline. Run the same command
again to resume; more optimizers, tasks, trials or seeds run only what is new.

examples:
  bsbench compare optimizer=mine.Signum,adamw,sgdm
  bsbench compare optimizer=mine.Signum,adamw,muon suite=small
  bsbench compare optimizer=mine.Signum,adamw dataset=mnist model=cnn trainer.epochs=2
  bsbench compare optimizer=mine.Signum,adamw task=mine.Sine
  bsbench compare optimizer=mine.Signum,adamw +optimizer.beta=0.5,0.9
  bsbench compare optimizer=mine.Signum,adamw '+optimizer.beta=interval(0.1,0.9)'
"""

COMPARE_KEYS = """\
keys, beside those of `bsbench train`:
  suite             offline (the default), small, papers, or your own
  compare.name      names its files; default: the suite's or the task's name
  compare.trials    tuning runs per optimizer, task and seed; default 12; 0 for none
  compare.seeds     searches, each with one final run; default 5
  compare.baseline  default: adamw if it is listed, else the last one
  compare.speedup   also train the baseline on other budgets; on for our suites
  compare.tune_on   loss (the default) or metric
"""

TRAIN = """\
Train one model, or sweep over several settings with -m. Run the same command
again to skip what has finished and resume the rest.

examples:
  bsbench train dataset=mnist trainer.epochs=10
  bsbench train model=resnet34 optimizer=sgdm trainer.devices=all
  bsbench train model=transformer dataset.tokens=char optimizer=muon
  bsbench train task=mine.Sine optimizer=mine.Signum trainer.steps=500
  bsbench train dataset=iris optimizer=mpr+ simulations=50
  bsbench train -m optimizer=bsadam,sgdm,adam seed=0,1,2 hydra/launcher=joblib
  bsbench train -m experiment=cg-uci
  bsbench train dataset=ptb --cfg job
"""

RANGE_TEST = """\
Probe learning rates, try Bsadam at the likely ones, plot both, and print its
bounds with a `bsbench train` command that uses them.

examples:
  bsbench lr-range-test dataset=mnist model=cnn
  bsbench lr-range-test range_test.mode=linear range_test.end_lr=2
"""

REPORT = """\
Turn a folder of runs into one HTML page, tables (Markdown, CSV, LaTeX) and
figures (PNG, PDF), and print the main table.

examples:
  bsbench report
  bsbench report results/runs/bsadam-mnist --out paper/results
"""

COMMON_KEYS = """\
common keys (--cfg job shows them all):
  seed, data_dir, output_dir, force, simulations
  trainer.epochs or trainer.steps, trainer.eval_every, trainer.batch_size
  trainer.accelerator, trainer.devices, trainer.accumulate
  dataset.limit_train, dataset.limit_test, dataset.val_fraction
  optimizer.lr, optimizer.weight_decay, optimizer.min_lr, optimizer.max_lr
  range_test.steps, range_test.mode
"""
