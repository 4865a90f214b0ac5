"""Collect what a user's files leave in doubt, to ask all at once with overrides that settle it."""

import re
import shlex
from typing import Any

from bsbench.config.schema import OwnData
from bsbench.errors import InputError

NEEDS_NO_QUOTES = re.compile(r"(?!(?i:true|false|null|nan|inf)$)[A-Za-z_]\w*", re.ASCII)


class Questions[D: OwnData]:
    """A reader asks, goes on with the answer that it proposed, and calls `check` at its end."""

    def __init__(self, config: D) -> None:
        self.config = config
        self.texts: list[str] = []
        self.answers: dict[str, Any] = {}

    def ask(self, text: str, **answers: Any) -> None:
        """Record a doubt and the `dataset` settings likeliest to settle it. Lists accumulate."""
        self.texts.append(text)
        for key, value in answers.items():
            if isinstance(value, list):
                value = list(dict.fromkeys([*self.setting(key), *value]))
            self.answers[key] = value

    def setting(self, key: str) -> Any:
        """Return a setting as it will be once the proposed overrides are added."""
        return self.answers.get(key, getattr(self.config, key))

    def error(self, text: str, **answers: Any) -> InputError:
        """Return an error to raise now, which reports this problem and all the earlier ones."""
        self.ask(text, **answers)
        return InputError(self._message())

    def check(self) -> None:
        if self.texts:
            raise InputError(self._message())

    def _message(self) -> str:
        line = shlex.join(f"dataset.{key}={_literal(v)}" for key, v in self.answers.items())
        if len(self.texts) == 1:
            advice = f" Add: {line}" if line else ""
            return f"{self.config.path}: {self.texts[0]}{advice}"
        lines = [f"{self.config.path} leaves {len(self.texts)} things in doubt:"]
        lines += [f"- {text}" for text in self.texts]
        if line:
            lines += ["For the likeliest answers, add:", line]
        return "\n".join(lines)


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
