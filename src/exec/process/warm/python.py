"""Waits for one call of a Python script, with the script's imports done.

    python3 [OPTION]... python.py python3 [OPTION]... (SCRIPT | -m MODULE | -c CODE [FOLDER MODULE])

The words after this file's name are the start of the call's own command line. The rest of it comes
first on stdin. The last form is how a module is run in a workspace.

Only a script's preamble runs ahead: its first statements, as long as they import packages or set
what a package reads when it is imported. If that fails, or used something that the call changes,
this process executes the call's command line instead, which is a cold start.

Every module that is imported here is built in or already loaded, so none can be the skill's. The
syntax is that of Python 3.6, which must get as far as a cold start.
"""

# ruff: noqa: S102, BLE001
# Running a script, and taking whatever it raises, is the purpose of this file.

import _ast
import builtins
import gc
import io
import os
import stat
import sys

# The fields that the interpreter gives `__main__`, in its order.
MAIN_FIELDS = [name for name in list(globals()) if name.startswith("__")]
LENGTH_DIGITS = 10
SETTERS = {
    "filterwarnings",
    "simplefilter",
    "environ.setdefault",
    "environ.update",
    "matplotlib.use",
    "mpl.use",
}

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import CodeType, ModuleType
    from typing import Any


def dotted(node: _ast.AST) -> str:
    if isinstance(node, _ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, _ast.Name) else "?"


def is_plain(node: "_ast.AST | None") -> bool:
    """Whether the expression only names things."""
    if isinstance(node, (_ast.Tuple, _ast.List)):
        return all(map(is_plain, node.elts))
    if isinstance(node, _ast.Dict):
        return all(map(is_plain, [*node.keys, *node.values]))
    return isinstance(node, _ast.Constant) or (node is not None and "?" not in dotted(node))


def is_setting(node: _ast.stmt) -> bool:
    if isinstance(node, _ast.Assign):
        target = node.targets[0]
        if isinstance(target, _ast.Subscript):
            is_settable = dotted(target.value).endswith("environ") and is_plain(target.slice)
        else:
            is_settable = isinstance(target, _ast.Name)
        return is_settable and len(node.targets) == 1 and is_plain(node.value)
    if isinstance(node, _ast.Expr) and isinstance(node.value, _ast.Call):
        call = node.value
        is_setter = any(f".{dotted(call.func)}".endswith(f".{name}") for name in SETTERS)
        return is_setter and all(map(is_plain, [*call.args, *(key.value for key in call.keywords)]))
    return is_inert(node)


def is_inert(node: _ast.stmt) -> bool:
    return isinstance(node, _ast.Pass) or (isinstance(node, _ast.Expr) and is_plain(node.value))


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


def read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


class Imports:
    """Tells the packages, which are imported ahead, from the skill's own modules, which are not."""

    def __init__(self) -> None:
        folders = [os.environ["SKILL_DIR"], sys.path[0] or "."]
        self.own_folders = tuple(os.path.realpath(folder) + "/" for folder in folders)
        self.seen: set[str] = set()

    def find_own(self, name: str) -> "str | None":
        """The path of the top-level module `name`, without any `.py`, if that is the skill's."""
        if name in sys.modules:
            return None
        for finder in sys.meta_path:
            spec = finder.find_spec(name, None)
            if spec:
                place = next(iter(spec.submodule_search_locations or [spec.origin or "/"]))
                is_own = "/" in place and os.path.realpath(place).startswith(self.own_folders)
                is_own &= "/site-packages/" not in place
                return place.removesuffix(".py") if is_own else None
        return None

    def imports_packages(self, node: _ast.stmt) -> bool:
        names = imported(node)
        return bool(names) and not any(self.find_own(name.split(".")[0]) for name in names)

    def preamble_of(self, node: _ast.stmt) -> "list[_ast.stmt] | None":
        """What to run ahead in place of the statement. `None` if it must wait for the call."""
        if not isinstance(node, _ast.Try):
            return [node] if self.is_preamble(node) else None
        if node.finalbody or not all(map(self.is_preamble, node.body + node.orelse)):
            return None
        if all(self.is_preamble(line) for handler in node.handlers for line in handler.body):
            return [node]
        # Other handlers are left out. If one is needed, the call starts cold.
        return node.body + node.orelse

    def is_preamble(self, node: _ast.stmt) -> bool:
        return self.imports_packages(node) or is_setting(node)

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
                    if not self.import_leading(path):
                        return
                    break

    def look_into_first(self, node: _ast.stmt) -> None:
        for module in imported(node)[:1]:
            self.look_into(module)

    def import_leading(self, path: str) -> bool:
        """Returns whether the file has nothing but imports of packages."""
        for node in parse(read(path), path):
            if self.imports_packages(node):
                exec(compiled([node], path), {"__name__": path})
            elif not is_inert(node):
                self.look_into_first(node)
                return False
        return True


def stamp(path: "str | bytes", is_listed: bool) -> "tuple[int, ...] | None":
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    changed = status.st_ctime_ns if is_listed or stat.S_ISREG(status.st_mode) else 0
    return status.st_dev, status.st_ino, changed


class WatchedFunction:
    """Stands in for a function that takes a path, and notes each path."""

    def __init__(self, function: "Callable[..., Any]", paths: "set[str | bytes]") -> None:
        self.function = function
        self.paths = paths

    def __call__(self, *arguments: "Any", **keywords: "Any") -> "Any":
        path = arguments[0] if arguments else keywords.get("path", keywords.get("file", "."))
        if isinstance(path, (str, bytes, os.PathLike)):
            self.paths.add(os.fspath(path))
        return self.function(*arguments, **keywords)

    def __getattr__(self, name: str) -> "Any":
        return getattr(self.function, name)

    # Libraries look functions up in sets such as `os.supports_dir_fd`.
    def __eq__(self, other: object) -> bool:
        return self.function == other

    def __hash__(self) -> int:
        return hash(self.function)


class WatchedArguments(list):  # type: ignore[type-arg]
    """Stands in for `sys.argv`, and notes any use of more than its first item."""

    is_used = False

    def __bool__(self) -> bool:
        return True


def noting_use(method: "Callable[..., Any]") -> "Callable[..., Any]":
    def noted(self: WatchedArguments, *arguments: "Any") -> "Any":
        self.is_used |= method is not list.__getitem__ or arguments != (0,)
        return method(self, *arguments)

    return noted


for name, method in vars(list).items():
    if callable(method) and name not in {"__new__", "__init__", "__getattribute__"}:
        setattr(WatchedArguments, name, noting_use(method))


class Watch:
    """Notes what the preamble uses that could be different once the call has come."""

    def __init__(self) -> None:
        self.cwd = os.getcwd()
        self.opened: set[str | bytes] = set()
        self.listed: set[str | bytes] = set()
        self.arguments = WatchedArguments(sys.argv)
        # Each original, by the id of what stands in for it.
        self.originals: dict[int, tuple[object, object]] = {}
        self.replace(sys, "argv", self.arguments)
        for module, names, paths in [
            (os, ["stat", "lstat", "access", "open"], self.opened),
            (os, ["listdir", "scandir"], self.listed),
            (builtins, ["open"], self.opened),
            (io, ["open"], self.opened),
        ]:
            for name in names:
                self.replace(module, name, WatchedFunction(getattr(module, name), paths))

    def replace(self, module: "ModuleType", name: str, stand_in: object) -> None:
        self.originals[id(stand_in)] = stand_in, getattr(module, name)
        setattr(module, name, stand_in)

    def end(self) -> None:
        """Puts the originals back, in the modules that have taken a stand-in too."""
        for module in list(sys.modules.values()):
            # `vars` would load a lazy module.
            is_module = issubclass(type(module), type(sys))
            fields = object.__getattribute__(module, "__dict__") if is_module else {}
            for name, value in list(fields.items()):
                if id(value) in self.originals:
                    fields[name] = self.originals[id(value)][1]
        self.listed.update(folder or "." for folder in sys.path)
        self.stamps = list(self.take_stamps())

    def take_stamps(self) -> "Iterator[tuple[int, ...] | None]":
        for paths in [self.opened, self.listed]:
            for path in paths:
                if not os.fsdecode(path).startswith("/proc/"):
                    yield stamp(path, paths is self.listed)

    def still_holds(self) -> bool:
        return not self.arguments.is_used and self.stamps == list(self.take_stamps())


class HeldStreams:
    """Keeps the preamble from stdin, and holds back what it prints, as a cold start repeats that."""

    def __init__(self) -> None:
        self.real = [os.dup(number) for number in range(3)]
        self.pipes = []
        for number in range(3):
            pipe, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            os.dup2(writer, number)
            os.close(writer)
            self.pipes.append(pipe)

    def end(self) -> "list[bytes] | None":
        """What was written to each stream. `None` if something has kept one of the pipes."""
        for number, real in enumerate(self.real):
            os.dup2(real, number)
            os.close(real)
        written = []
        is_kept = False
        for pipe in self.pipes:
            with open(pipe, "rb", buffering=0) as file:
                written.append(file.read() or b"")
                is_kept |= file.read() is None
        return None if is_kept else written


def new_main(fields: "dict[str, object]") -> None:
    """Replaces `__main__`, and leaves all that exists by now out of garbage collection.

    Collecting the packages' objects would take most of a short call. The script's own objects
    must be collected, so that its files are closed, and so `__main__` must be newer than that.
    """
    gc.collect()
    gc.freeze()
    sys.modules["__main__"] = type(sys)("__main__")
    vars(sys.modules["__main__"]).update(fields)


def prepare(words: "list[str]") -> "CodeType":
    """Runs the preamble, and returns the code that is left for the call."""
    fields: dict[str, object] = dict.fromkeys(MAIN_FIELDS)
    fields.update(__name__="__main__", __builtins__=builtins)
    if "__annotations__" in fields:
        fields["__annotations__"] = {}
    module = None
    source: bytes | str
    if words[0] in {"-c", "-m"}:
        del fields["__file__"]
        fields.pop("__cached__", None)
        fields["__loader__"] = sys.__loader__
        path = "<string>"
        source = words[1]
        sys.path[0] = ""
        if words[0] == "-m":
            sys.path[0] = os.getcwd()
            module = words[1]
            source = f"__import__('runpy')._run_module_as_main({module!r})"
            __import__("runpy")
        elif words[2:]:
            sys.path[0], module = words[2:]
    else:
        path = os.path.join(os.getcwd(), words[0])
        source = read(path)
        sys.path[0] = os.path.dirname(os.path.realpath(path))
        fields.update(__file__=path, __loader__=type(globals()["__loader__"])("__main__", path))

    imports = Imports()
    rest = parse(source, path)
    futures = [node for node in rest if imported(node) == ["__future__"]]
    preamble: list[_ast.stmt] = []
    while rest:
        statements = imports.preamble_of(rest[0])
        if statements is None:
            break
        preamble += statements
        del rest[0]
    first = compiled(preamble, path)
    code = compiled(futures + rest, path)

    main = sys.modules["__main__"] = type(sys)("__main__")
    vars(main).update(fields)
    references = sys.getrefcount(main), sys.getrefcount(vars(main))
    exec(first, vars(main))
    if module:
        imports.look_into(module)
    elif rest:
        imports.look_into_first(rest[0])
    if references == (sys.getrefcount(main), sys.getrefcount(vars(main))):
        new_main(vars(main))
    return code


def is_supported() -> bool:
    """Whether the interpreter would set a script up as `prepare` does."""
    return sys.hexversion >= 0x03090000 and not getattr(sys.flags, "safe_path", False)


def read_exactly(length: int) -> bytes:
    content = b""
    while len(content) < length:
        content += os.read(0, length - len(content)) or sys.exit(1)
    return content


def wait_for_call() -> "CodeType":
    """Returns the code to run as `__main__`, unless it starts the call cold."""
    os.unlink(sys.argv[0])
    command = sys.argv[1:]
    environment = dict(os.environb)
    words = command[1:]
    while words[0] in {"-u", "-B"}:
        del words[0]
    sys.argv[:] = [words[0], *words[2:]]

    streams = HeldStreams()
    watch = Watch()
    try:
        code = prepare(words) if is_supported() else None
    except BaseException:
        code = None
    watch.end()
    written = streams.end()
    has_moved = os.getcwd() != watch.cwd

    *arguments, _ = map(os.fsdecode, read_exactly(int(read_exactly(LENGTH_DIGITS))).split(b"\0"))
    # A workspace is at this path only now.
    os.chdir(watch.cwd)
    if code is None or written is None or has_moved or not watch.still_holds():
        os.execve(sys.executable, command + arguments, environment)
    for number, content in enumerate(written):
        if content:
            os.write(number, content)
    watch.arguments += arguments
    sys.argv += arguments
    if hasattr(sys, "orig_argv"):
        sys.orig_argv[:] = command + arguments
    return code


def run(code: "CodeType") -> None:
    try:
        exec(code, vars(sys.modules["__main__"]))
        return
    except (SystemExit, KeyboardInterrupt):
        raise
    except BaseException as uncaught:
        error = uncaught
    # The traceback begins where the interpreter's own would.
    frames = error.__traceback__
    while frames and (frames.tb_frame.f_code is run.__code__ or is_for_module(frames.tb_frame)):
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)
    sys.exit(1)


def is_for_module(frame: "Any") -> bool:
    return "_run_module_as_main" in frame.f_code.co_names


run(wait_for_call())
