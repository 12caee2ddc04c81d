"""A script's preamble: its first statements, as long as no call could make a difference to them.

They import packages, or set what an import reads: a variable, a backend, a filter or `sys.path`.
"""

# ruff: noqa: S102
# Running a script is the purpose of this file.

import _ast
import io
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType
    from typing import Any

# The functions that a preamble may call, by the end of their names.
SETTERS = (
    ".filterwarnings",
    ".simplefilter",
    ".environ.setdefault",
    ".environ.update",
    ".matplotlib.use",
    ".mpl.use",
)
PATH_SETTERS = (".sys.path.insert", ".sys.path.append")
VALUE_MAKERS = (
    ".str",
    ".Path",
    ".resolve",
    ".absolute",
    ".path.abspath",
    ".path.dirname",
    ".path.join",
    ".path.realpath",
    ".getLogger",
)


def dotted(node: _ast.AST) -> str:
    """The name that the expression ends with, with a dot before each part."""
    if isinstance(node, _ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    return f".{node.id}" if isinstance(node, _ast.Name) else ""


def is_plain(node: "_ast.AST | None") -> bool:
    """Whether the expression only names things, or puts a path together."""
    if node and dotted(node).endswith((".argv", ".orig_argv")):
        return False
    if isinstance(node, (_ast.Tuple, _ast.List)):
        return all(map(is_plain, node.elts))
    if isinstance(node, _ast.Dict):
        return all(map(is_plain, [*node.keys, *node.values]))
    if isinstance(node, _ast.BinOp):
        return is_plain(node.left) and is_plain(node.right)
    if isinstance(node, _ast.Subscript):
        is_parent = dotted(node.value).endswith(".parents")
        return is_parent and is_plain(node.value) and is_plain(node.slice)
    if isinstance(node, _ast.Attribute):
        return is_plain(node.value)
    return isinstance(node, (_ast.Constant, _ast.Name)) or calls(node, VALUE_MAKERS)


def calls(node: "_ast.AST | None", functions: "tuple[str, ...]") -> bool:
    """Whether the expression or statement calls one of `functions` with plain arguments."""
    if isinstance(node, _ast.Expr):
        return calls(node.value, functions)
    if not isinstance(node, _ast.Call) or not dotted(node.func).endswith(functions):
        return False
    return all(map(is_plain, [node.func, *node.args, *(key.value for key in node.keywords)]))


def is_setting(node: _ast.stmt) -> bool:
    if not isinstance(node, _ast.Assign):
        return calls(node, SETTERS)
    target = node.targets[0]
    if isinstance(target, _ast.Subscript):
        is_variable = dotted(target.value).endswith(".environ")
        is_settable = is_variable and is_plain(target.value) and is_plain(target.slice)
    else:
        is_settable = isinstance(target, _ast.Name)
    return is_settable and len(node.targets) == 1 and is_plain(node.value)


def is_inert(node: _ast.stmt) -> bool:
    is_constant = isinstance(node, _ast.Expr) and isinstance(node.value, _ast.Constant)
    return is_constant or isinstance(node, _ast.Pass)


def imported(node: _ast.stmt) -> "list[str]":
    if isinstance(node, _ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, _ast.ImportFrom) and not node.level:
        return [node.module or ""]
    return []


def parse(source: "bytes | str", path: str) -> "list[_ast.stmt]":
    tree: Any = compile(source, path, "exec", _ast.PyCF_ONLY_AST, dont_inherit=True)
    return list(tree.body)


def compiled(statements: "list[_ast.stmt]", path: str) -> "CodeType":
    return compile(_ast.Module(statements, []), path, "exec", dont_inherit=True)


def quietly(function: "Callable[[Any, str], Any]", code: object, path: str) -> "Any":
    """Parses or compiles code whose warnings are printed another time."""
    stderr = sys.stderr
    sys.stderr = io.StringIO()
    try:
        return function(code, path)
    finally:
        sys.stderr = stderr


def read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


class Preamble:
    """Packages are imported ahead. The skill's own modules are not, as they can do anything."""

    def __init__(self) -> None:
        folders = [os.environ["SKILL_DIR"], sys.path[0] or "."]
        self.own_folders = tuple(os.path.realpath(folder) + "/" for folder in folders)
        self.seen: set[str] = set()

    def run(self, source: "bytes | str", path: str, fields: "dict[str, object]") -> "CodeType":
        """Runs the preamble of `source` with the globals `fields`, and returns the rest of its code."""
        rest = parse(source, path)
        # The warnings and errors of the whole come first, as they would.
        compiled(rest, path)
        futures = [node for node in rest if imported(node) == ["__future__"]]
        is_first = True
        while rest:
            statements = self.statements_for(rest[0])
            if statements is None:
                self.look_into_first(rest[0])
                break
            # Any string but the first would be taken for the docstring.
            statements = [node for node in statements if is_first or not is_inert(node)]
            exec(quietly(compiled, statements, path), fields)
            is_first = False
            del rest[0]
        code: CodeType = quietly(compiled, futures + rest, path)
        return code

    def is_own(self, path: str) -> bool:
        if "/" not in path or "/site-packages/" in path:
            return False
        return os.path.realpath(path).startswith(self.own_folders)

    def find_own(self, name: str) -> "str | None":
        """The path of the top-level module `name`, without any `.py`, if that is the skill's."""
        if name in sys.modules:
            return None
        for finder in sys.meta_path:
            spec = finder.find_spec(name, None)
            if spec:
                place = next(iter(spec.submodule_search_locations or [spec.origin or "/"]))
                return place.removesuffix(".py") if self.is_own(place) else None
        return None

    def imports_packages(self, node: _ast.stmt) -> bool:
        names = imported(node)
        return bool(names) and not any(self.find_own(name.split(".")[0]) for name in names)

    def statements_for(self, node: _ast.stmt) -> "list[_ast.stmt] | None":
        """What to run ahead in place of the statement. `None` if it must wait for the call."""
        if not isinstance(node, _ast.Try):
            return [node] if self.is_preamble(node) or calls(node, PATH_SETTERS) else None
        if node.finalbody or not all(map(self.is_preamble, node.body + node.orelse)):
            return None
        if all(self.is_preamble(line) for handler in node.handlers for line in handler.body):
            return [node]
        # Other handlers are left out. If one is needed, the call starts cold.
        return node.body + node.orelse

    def is_preamble(self, node: _ast.stmt) -> bool:
        return self.imports_packages(node) or is_setting(node) or is_inert(node)

    def look_into(self, module: str) -> None:
        """Imports the packages that the skill's own `module` would import before it does more."""
        top, *inner = module.split(".")
        place = self.find_own(top)
        if place is None or top in self.seen:
            return
        self.seen.add(top)
        for depth in range(len(inner) + 1):
            stem = os.path.join(place, *inner[:depth])
            for path in [f"{stem}/__init__.py", f"{stem}.py"]:
                if os.path.isfile(path):
                    if not self.import_leading(read(path), path):
                        return
                    break

    def look_into_first(self, node: _ast.stmt) -> None:
        for module in imported(node)[:1]:
            self.look_into(module)

    def import_leading(self, source: "bytes | str", path: str) -> bool:
        """Returns whether the source has nothing but imports of packages."""
        for node in quietly(parse, source, path):
            if self.imports_packages(node):
                exec(compiled([node], path), {"__name__": path})
            elif not is_inert(node):
                self.look_into_first(node)
                return False
        return True
