# A task of your own. Its arguments go in as +task.NAME=VALUE.
_target_: ???
name: null
