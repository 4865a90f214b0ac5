"""The user's code as part of a run's identity."""

import ast
import hashlib
import sys
from collections.abc import Iterator
from functools import cache
from importlib import metadata, util
from pathlib import Path

from bsbench.config.schema import Config, Custom
from bsbench.custom.targets import load_target

# What our own optimizers stand on too. Their versions are recorded, and start no new run.
FOUNDATIONS = {"bsbench", "torch", "numpy", *sys.stdlib_module_names}


def code_facts(config: Config) -> dict[str, str]:
    sections = {"optimizer": config.optimizer, "model": config.model}
    return {
        f"{group}_code": _fingerprint(f"{group}._target_", section.target)
        for group, section in sections.items()
        if isinstance(section, Custom)
    }


@cache  # taken once, with the import: a later edit does not change the code that is running
def _fingerprint(key: str, name: str) -> str:
    load_target(key, name)
    root = name.partition(".")[0]
    waiting, parts = [root], {}
    while waiting:
        module = waiting.pop()
        if module in parts or (module in FOUNDATIONS and module != root):
            continue
        files = _source_files(module)
        if any({"site-packages", "dist-packages"} & set(file.parts) for file in files[:1]):
            parts[module] = _installed(module, files)
        else:
            parts[module] = [(file.name, file.read_bytes()) for file in files]
            waiting += [imported for file in files for imported in _imports(file)]
    return hashlib.sha256(repr(sorted(parts.items())).encode()).hexdigest()[:16]


def _source_files(module: str) -> list[Path]:
    """A package counts as a whole."""
    try:
        spec = util.find_spec(module)
    except (ImportError, ValueError):
        return []
    if spec and spec.submodule_search_locations:
        folders = map(Path, spec.submodule_search_locations)
        return [file for folder in folders for file in sorted(folder.rglob("[!.]*.py"))]
    return [Path(spec.origin)] if spec and spec.has_location and spec.origin else []


def _installed(module: str, files: list[Path]) -> list:
    """The version, and the source too where it may change under one version."""
    owners = [metadata.distribution(name) for name in _owners().get(module, [])]
    if owners and not any(owner.read_text("direct_url.json") for owner in owners):
        return sorted((owner.name, owner.version) for owner in owners)
    return [(file.name, file.read_bytes()) for file in files]


_owners = cache(metadata.packages_distributions)


def _imports(file: Path) -> Iterator[str]:
    """Top-level names, also of imports inside functions, which may not have run yet."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # not a file that can be running
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from (alias.name.partition(".")[0] for alias in names)
            case ast.ImportFrom(module=str(module), level=0):
                yield module.partition(".")[0]
            case ast.Call(func=function, args=[ast.Constant(value=str(module)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    yield module.partition(".")[0]
