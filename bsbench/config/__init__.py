"""The settings, and how they are composed and checked. Only `compose` and `plan` import Hydra."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# A wheel has conf/ inside the package, a checkout beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
# Optimizers from other packages. An option file of the user's takes the place of one of these.
PUBLISHED = CONF / "published"
