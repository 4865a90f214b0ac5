"""The user's code as part of a run's identity."""

import ast
import hashlib
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata, util
from pathlib import Path

from bsbench.caches import per_command
from bsbench.custom import notebook
from bsbench.custom.opened_files import is_installed, read_on_import
from bsbench.custom.targets import load_target

# What our own optimizers stand on too. Their versions are recorded, and start no new run.
FOUNDATIONS = {"bsbench", "torch", "numpy", *sys.stdlib_module_names}

Parts = dict[str, list]  # per top-level module: its version, or its files' names and contents


def code_facts(group: str, targets: Iterable[str], files_read: list[str]) -> dict[str, str]:
    """`GROUP_code` changes with what the code does and reads, `GROUP_source` with its bytes."""
    source: Parts = {}
    logic: Parts = {}
    for name in targets:
        own_source, own_logic = _parts(f"{group}._target_", name)
        source, logic = source | own_source, logic | own_logic
    if files := {*files_read, *(digest for module in source for digest in read_on_import(module))}:
        source[" files"] = logic[" files"] = sorted(files)
    return {f"{group}_code": _digest(logic), f"{group}_source": _digest(source)}


def _digest(parts: Parts) -> str:
    return hashlib.sha256(repr(sorted(parts.items())).encode()).hexdigest()[:16]


@per_command  # taken once, with the import: a later edit does not change the code that is running
def _parts(key: str, name: str) -> tuple[Parts, Parts]:
    load_target(key, name)
    root = name.partition(".")[0]
    waiting = [root]
    source: Parts = {}
    logic: Parts = {}
    if definition := notebook.defined.get(name):
        source[name] = logic[name] = [definition.digest]
        waiting = list(definition.modules)
    while waiting:
        module = waiting.pop()
        if module in source or (module in FOUNDATIONS and module != root):
            continue
        files = _source_files(module)
        if files and is_installed(files[0]):
            source[module] = logic[module] = _installed(module, files)
        else:
            source[module] = [(file.name, file.read_bytes()) for file in files]
            trees = [(file_name, _parse(content)) for file_name, content in source[module]]
            logic[module] = [(file_name, ast.unparse(tree)) for file_name, tree in trees]
            waiting += [imported for _, tree in trees for imported in _imports(tree)]
    return source, logic


def _source_files(module: str) -> list[Path]:
    """Return a module's file, or all the files of a package."""
    try:
        spec = util.find_spec(module)
    except ImportError, ValueError:
        return []
    if spec and spec.submodule_search_locations:
        folders = map(Path, spec.submodule_search_locations)
        return [file for folder in folders for file in sorted(folder.rglob("[!.]*.py"))]
    return [Path(spec.origin)] if spec and spec.has_location and spec.origin else []


def _installed(module: str, files: list[Path]) -> list:
    """Return a package's version, or its source where it may change under one version."""
    owners = [metadata.distribution(name) for name in _owners().get(module, [])]
    if owners and not any(owner.read_text("direct_url.json") for owner in owners):
        return sorted((owner.name, owner.version) for owner in owners)
    return [(file.name, file.read_bytes()) for file in files]


_owners = per_command(metadata.packages_distributions)


def _parse(content: bytes) -> ast.Module:
    """Return the code without its comments, docstrings and layout."""
    try:
        tree = ast.parse(content)
    except SyntaxError, ValueError:  # not a file that can be running
        return ast.parse("")
    for node in ast.walk(tree):
        has_docs = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
        if has_docs and ast.get_docstring(node) is not None:  # type: ignore[arg-type]
            del node.body[0]  # type: ignore[attr-defined]
    return tree


def _imports(tree: ast.Module) -> Iterator[str]:
    """Yield the top-level modules that a file imports, also in functions that have not run yet."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from (alias.name.partition(".")[0] for alias in names)
            case ast.ImportFrom(module=str(module), level=0):
                yield module.partition(".")[0]
            case ast.Call(func=function, args=[ast.Constant(value=str(module)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    yield module.partition(".")[0]
