# Any torch model. Its arguments go in as +model.NAME=VALUE.
_target_: ???
name: null
