# bsbench/config/schema.py explains every key.
defaults:
  - _self_
  - dataset: digits
  - model: mlp
  - optimizer: bsadam
  - scheduler: step
  - optional recipe: ${dataset}-${model}
  - task: null
  - experiment: null
  - override hydra/job_logging: disabled
  - override hydra/hydra_logging: disabled

task: null
seed: 0
data_dir: ${oc.env:BSBENCH_DATA,null}
output_dir: results/runs
force: false
simulations: 1

dataset:
  limit_train: null
  limit_test: null
  val_fraction: 0.0

trainer:
  epochs: ???
  steps: null
  eval_every: null
  score_test: true
  batch_size: 128
  accumulate: 1
  accelerator: auto
  devices: 1
  precision: auto
  sync_batch_norm: true
  compile: false
  cuda_graphs: true
  clip_norm: null
  error_goal: null
  workers: null
  ema: null
  stall_seconds: 300
  tensorboard: false

range_test:
  steps: 1200
  mode: exponential
  start_lr: 1e-5
  end_lr: null

# What a data set or a pair tunes for several optimizers at once.
recipe:
  sgd_lr: 0.1
  momentum_lr: 0.1
  weight_decay: 0.0

hydra:
  output_subdir: null
  job:
    name: bsbench
