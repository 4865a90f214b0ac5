"""The text of --help."""

OVERVIEW = """\
usage: bsbench COMMAND [arguments]

Compare neural-network optimizers.

commands:
  train [KEY=VALUE ...] [-m]          one run, or a sweep
  lr-range-test [KEY=VALUE ...] [-m]  the range test's curve, its plot and Bsadam's bounds
  report [DIR] [--out DIR]            tables, figures and one HTML page
  runs [DIR]                          every run with its status and result
  download NAME...                    fetch data ahead of time

examples:
  bsbench train                       Bsadam on the offline digits set
  bsbench train -m optimizer=bsadam,sgdm,adam seed=0,1,2
  bsbench report

`bsbench COMMAND --help` says more. For bash completion: eval "$(bsbench -sc install=bash)"
"""

TRAIN = """\
Train one model, or sweep over several settings with -m. Run the same command
again to skip what has finished and resume the rest.

examples:
  bsbench train dataset=mnist trainer.epochs=10
  bsbench train model=resnet34 optimizer=sgdm trainer.devices=all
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
  trainer.epochs, trainer.batch_size, trainer.accelerator, trainer.devices
  dataset.limit_train, dataset.limit_test, dataset.val_fraction
  optimizer.lr, optimizer.weight_decay, optimizer.min_lr, optimizer.max_lr
  range_test.steps, range_test.mode
"""
