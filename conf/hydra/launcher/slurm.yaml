# `hydra/launcher=slurm`: one Slurm job per run. Change a value with hydra.launcher.NAME=VALUE.
defaults:
  - submitit_slurm

timeout_min: 720
max_num_timeout: 30  # how often a job is requeued at its time limit
signal_delay_s: 60
gpus_per_node: ${gpus:}  # trainer.devices, or none for a run on the CPU
cpus_per_task: ${per_device:4}
mem_gb: ${per_device:16}
array_parallelism: 32
additional_parameters:
  requeue: true
