"""Settings by dotted key, and the role that the schema gives each."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, get_args

from pydantic.fields import FieldInfo

from bsbench.config.schema import ADDED, Config, Role, Section

Settings = dict[str, Any]  # by dotted key


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Settings:
    flat: Settings = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


@cache
def role_of(key: str) -> Role:
    """Return a setting's role. An argument of a user's class has that of its section."""
    parts = key.split(".")
    for name in ".".join(parts[:2]), parts[0]:
        if role := next((mark for mark in _marks(name) if isinstance(mark, Role)), None):
            return role
    raise KeyError(key)


def deciding_settings(config: Mapping[str, Any]) -> Settings:
    """Return the settings of a plain config that can change a run's numbers."""
    return {
        key: value
        for key, value in flatten(config).items()
        if role_of(key) is not Role.NEITHER
        and not (ADDED in _marks(key) and value == default_of(key))
    }


def default_of(key: str) -> Any:
    return _fields()[key].default


def _marks(key: str) -> list[Any]:
    return _fields()[key].metadata if key in _fields() else []


@cache
def _fields() -> dict[str, FieldInfo]:
    fields = dict(Config.model_fields)
    for group, field in Config.model_fields.items():
        for section in _sections(field.annotation):
            fields |= {f"{group}.{name}": inner for name, inner in section.model_fields.items()}
    return fields


def _sections(annotation: Any) -> Iterator[type[Section]]:
    for part in get_args(annotation):
        yield from _sections(part)
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
