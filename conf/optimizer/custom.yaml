# Any torch optimizer. Its other arguments go in as +optimizer.NAME=VALUE.
_target_: ???
name: null
lr: null
weight_decay: ${recipe.weight_decay}
closure: false
decay_on: all
create_graph: false
matrices_only: false
own_schedule: false
