# A function of your own. Its other arguments go in as +scheduler.NAME=VALUE.
_target_: ???
name: null
warmup_epochs: 0.0
warmup_steps: 0
