"""Find the part of a user's modules that one class or function can depend on.

A statement is left out only if running it does nothing but bind a name, and nothing that is kept
mentions that name. Whatever is in doubt is kept.
"""

import ast
from collections.abc import Iterable, Iterator

# Code that uses any of these can reach what it does not name.
REFLECTION = {
    *("globals()", "vars()", "locals()", "eval()", "exec()", "dir()", "getattr()"),
    *("__subclasses__", "__init_subclass__", "__dict__", "getmembers", "attrgetter", "sys.modules"),
    *("instantiate", "resolve_name", "pickle", "weights_only"),  # which take names from data
}
PURE_CALLS = {"no_grad", "inference_mode", "enable_grad", "dataclass", "field"}
PURE_DECORATORS = {*PURE_CALLS, "staticmethod", "classmethod", "property", "cache", "override"}

type Statements = dict[str, list[ast.stmt]]  # by file


def reachable(files: Statements, names: Iterable[str], harmless: set[str]) -> Statements:
    """Return the statements that matter to some names. Importing `harmless` modules does not."""
    waiting = [each for body in files.values() for each in body if not _is_main_block(each)]
    bound = {each: _only_binds(each, harmless) for each in waiting}
    mentioned, kept = set(names), set[ast.stmt]()
    while found := [s for s in waiting if s not in kept and (not bound[s] or bound[s] & mentioned)]:
        kept.update(found)
        mentioned.update(name for statement in found for name in _mentions(statement))
        if mentioned & REFLECTION:
            kept.update(waiting)
    return {file: [each for each in body if each in kept] for file, body in files.items()}


def _only_binds(statement: ast.stmt, harmless: set[str]) -> set[str]:
    """Return the names that a statement binds, or none if it may do more than that."""
    names = set[str]()
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) if _is_inert(statement):
            names = {name}
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            names = {name} if _is_inert(statement) else set()
        case ast.Import(names=aliases):
            if all(each.name.partition(".")[0] in harmless for each in aliases):
                names = {each.asname or each.name.partition(".")[0] for each in aliases}
        case ast.ImportFrom(module=str(module), level=0, names=aliases):
            if module.partition(".")[0] in harmless - {"__future__"}:
                names = {each.asname or each.name for each in aliases}
    return set() if any(name == "*" or name.startswith("__") for name in names) else names


def _is_inert(node: ast.AST) -> bool:
    """Return whether running a definition calls nothing, and changes nothing outside it."""
    inner: list[ast.AST] = list(ast.iter_child_nodes(node))
    match node:
        case ast.FunctionDef() | ast.ClassDef():
            called = [
                each.func if isinstance(each, ast.Call) else each for each in node.decorator_list
            ]
            if any(_last_name(each) not in PURE_DECORATORS for each in called):
                return False
            if isinstance(node, ast.FunctionDef):
                inner = [node.args]  # its body does not run yet
            elif node.keywords:  # such as a metaclass, which may register it
                return False
        case ast.Lambda():
            inner = [node.args]
        case ast.Call() if _last_name(node.func) not in PURE_CALLS:
            return False
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            return False
        case ast.AugAssign() | ast.Delete() | ast.NamedExpr() | ast.Global():
            return False
    return all(map(_is_inert, inner))


def _mentions(statement: ast.stmt) -> Iterator[str]:
    for node in ast.walk(statement):
        match node:
            case ast.Name(id=name) | ast.alias(name=name):
                yield name
            case ast.Attribute(attr=name, value=owner):
                yield from (name, f"{_last_name(owner)}.{name}")
            case ast.keyword(arg="weights_only", value=ast.Constant(value=False)):
                yield "weights_only"
            case ast.Constant(value=str(text)):
                yield from text.split(".")
            case ast.Call(func=ast.Name(id="getattr"), args=[owner, wanted, *_]):
                if not isinstance(wanted, ast.Constant) and _last_name(owner) != "self":
                    yield "getattr()"
            case ast.Call(func=ast.Name(id=name)):
                yield f"{name}()"
            case ast.FunctionDef(name="__init_subclass__"):
                yield "__init_subclass__"


def _last_name(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _is_main_block(statement: ast.stmt) -> bool:
    is_plain_if = isinstance(statement, ast.If) and not statement.orelse
    return is_plain_if and ast.unparse(statement.test) == "__name__ == '__main__'"  # type: ignore[attr-defined]
