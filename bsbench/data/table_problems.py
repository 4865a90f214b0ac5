"""Collect the problems in a user's table, to report all at once with overrides that fix them."""

import re
import shlex
from typing import Any

from bsbench.config.schema import CsvData
from bsbench.errors import InputError

NEEDS_NO_QUOTES = re.compile(r"(?!(?i:true|false|null|nan|inf)$)[A-Za-z_]\w*", re.ASCII)


class TableProblems:
    def __init__(self, config: CsvData) -> None:
        self.config = config
        self.texts: list[str] = []
        self.settings: dict[str, Any] = {}

    def add(self, text: str, **settings: Any) -> None:
        """Record a problem and the `dataset` settings likeliest to fix it. Lists accumulate."""
        self.texts.append(text)
        for key, value in settings.items():
            if isinstance(value, list):
                earlier = self.settings.get(key, getattr(self.config, key))
                value = list(dict.fromkeys([*earlier, *value]))
            self.settings[key] = value

    def error(self, problem: str) -> InputError:
        """Return an error to raise now, which reports this problem and all the earlier ones."""
        self.add(problem)
        return self._error()

    def check(self) -> None:
        if self.texts:
            raise self._error()

    def _error(self) -> InputError:
        line = shlex.join(f"dataset.{key}={_literal(v)}" for key, v in self.settings.items())
        if len(self.texts) == 1:
            advice = f" Add: {line}" if line else ""
            return InputError(f"{self.config.path}: {self.texts[0]}{advice}")
        lines = [f"{self.config.path} leaves {len(self.texts)} things in doubt:"]
        lines += [f"- {text}" for text in self.texts]
        if line:
            lines += ["For the likeliest answers, add:", line]
        return InputError("\n".join(lines))


def _literal(value: Any) -> str:
    """Write a value as an override that Hydra reads back unchanged."""
    if isinstance(value, list):
        return f"[{','.join(map(_literal, value))}]"
    if not isinstance(value, str):
        return str(value).lower()
    if NEEDS_NO_QUOTES.fullmatch(value):
        return value
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)  # or Hydra would interpolate it
    text = re.sub(r'(\\*)("|$)', lambda found: 2 * found[1] + ('\\"' if found[2] else ""), text)
    return f'"{text}"'
