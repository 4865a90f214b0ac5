"""Take a digest of a user's code, which is part of a run's identity."""

import ast
import hashlib
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import metadata, util
from pathlib import Path
from typing import NamedTuple

from bsbench.caches import per_command
from bsbench.custom import notebook
from bsbench.custom.opened_files import is_installed, read_on_import
from bsbench.custom.reachable import Statements, reachable
from bsbench.custom.targets import load_target

# What our own optimizers stand on too. Their versions are recorded, and start no new run.
FOUNDATIONS = {"bsbench", "torch", "numpy", *sys.stdlib_module_names}
MAX_PARSED_BYTES = 1 << 20  # a larger package goes by its bytes, since parsing it would be slow
IMPORT = re.compile(rb"\n *+(?:from|import) (\w+)")

Parts = dict[str, list]  # per top-level module: its version, or its files' names and contents


def code_facts(group: str, targets: Iterable[str], files_read: list[str]) -> dict[str, str]:
    """`GROUP_code` changes with what the code does and reads, `GROUP_source` with its bytes."""
    source: Parts = {}
    logic: Parts = {}
    for name in targets:
        own_source, own_logic = _parts(f"{group}._target_", name)
        source |= own_source
        logic |= {f"{name} {module}": part for module, part in own_logic.items()}
    if files := {*files_read, *(digest for module in source for digest in read_on_import(module))}:
        source[" files"] = logic[" files"] = sorted(files)
    return {f"{group}_code": _digest(logic), f"{group}_source": _digest(source)}


def _digest(parts: Parts) -> str:
    return hashlib.sha256(repr(sorted(parts.items())).encode()).hexdigest()[:16]


@per_command  # taken once, with the import: a later edit does not change the code that is running
def _parts(key: str, name: str) -> tuple[Parts, Parts]:
    """Return the bytes of all the code that a name leads to, and what of it can matter to that."""
    load_target(key, name)
    root, *wanted = name.split(".")
    own: Parts = {}
    roots = [root]
    if definition := notebook.defined.get(name):
        own[name], roots = [definition.digest], definition.modules
    modules = _with_imports(roots, root, lambda module: _read(module).imports)
    source = own | {module: _read(module).source for module in modules}

    files = {path: body for module in modules for path, body in _read(module).files.items()}
    # What a notebook or an unparsed package uses of a module is not known.
    if not definition and not any(_read(module).is_large for module in modules):
        files = reachable(files, wanted, FOUNDATIONS)

    def still_imported(module: str) -> Iterable[str]:
        if _read(module).is_large:
            return _read(module).imports
        return _imports(each for path in _read(module).files for each in files[path])

    logic = own | {
        module: [
            (Path(path).name, [ast.unparse(statement) for statement in files[path]])
            for path in _read(module).files
        ]
        or _read(module).source
        for module in _with_imports(roots, root, still_imported)
    }
    return source, logic


def _with_imports(
    roots: list[str], named: str, imports_of: Callable[[str], Iterable[str]]
) -> set[str]:
    found, waiting = set(), list(roots)
    while waiting:
        module = waiting.pop()
        if module not in found and (module not in FOUNDATIONS or module == named):
            found.add(module)
            waiting += imports_of(module)
    return found


class Module(NamedTuple):
    """What has been read of a top-level module or package."""

    source: list
    files: Statements  # none if it is installed or large
    imports: set[str]
    is_large: bool = False


@per_command
def _read(module: str) -> Module:
    paths = _source_files(module)
    if paths and is_installed(paths[0]):
        return Module(_installed(module, paths), {}, set())
    source = [(path.name, path.read_bytes()) for path in paths]
    if sum(len(content) for _, content in source) <= MAX_PARSED_BYTES:
        files = {str(p): _parse(text).body for p, (_, text) in zip(paths, source, strict=True)}
        return Module(source, files, _imports(each for body in files.values() for each in body))
    whole = b"\n".join(part for name, content in source for part in (name.encode(), content))
    imported = {match.decode() for match in IMPORT.findall(whole)} - {module} - FOUNDATIONS
    local = {each for each in imported if _is_local(each)}
    return Module([hashlib.sha256(whole).hexdigest()], {}, local, is_large=True)


def _is_local(module: str) -> bool:
    with suppress(ImportError, ValueError):
        if spec := util.find_spec(module):
            places = [*(spec.submodule_search_locations or []), spec.origin or ""]
            return not is_installed(Path(places[0]))
    return False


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


def _imports(statements: Iterable[ast.stmt]) -> set[str]:
    """Return the top-level modules that some code imports, also in functions that have not run."""
    found = set[str]()
    for node in (node for statement in statements for node in ast.walk(statement)):
        match node:
            case ast.Import(names=names):
                found.update(alias.name for alias in names)
            case ast.ImportFrom(module=str(module), level=0):
                found.add(module)
            case ast.Call(func=function, args=[ast.Constant(value=str(module)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    found.add(module)
    return {name.partition(".")[0] for name in found}
