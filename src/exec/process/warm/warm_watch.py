"""Notices if a script's preamble, which runs before its call, would have gone otherwise in the call."""

import builtins
import io
import os
import stat
import sys

# What the preamble finds on stdin, so that a read shows.
BAIT = b"\n"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import ModuleType
    from typing import Any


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

    def __radd__(self, other: "list[str]") -> "list[str]":
        return other + list(self)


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

    def has_seen_use(self) -> bool:
        """Whether the preamble has used the arguments, or has left the call's folder."""
        return self.arguments.is_used or os.getcwd() != self.cwd

    def still_holds(self) -> bool:
        return self.stamps == list(self.take_stamps())


class HeldStreams:
    """Keeps the preamble from stdin, and holds back what it prints, as a cold start repeats that."""

    def __init__(self) -> None:
        self.real = [os.dup(number) for number in range(3)]
        self.pipes = []
        for number in range(3):
            reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            if number == 0:
                os.write(writer, BAIT)
            os.dup2(writer if number else reader, number)
            os.close(writer)
            self.pipes.append(reader)

    def end(self) -> "list[bytes] | None":
        """What was written to stdout and stderr. `None` if one is still held, or stdin was read."""
        for number, real in enumerate(self.real):
            os.dup2(real, number)
            os.close(real)
        left = []
        is_held = False
        for pipe in self.pipes:
            with open(pipe, "rb", buffering=0) as file:
                left.append(file.read() or b"")
                is_held |= file.read() is None
        return None if is_held or left[0] != BAIT else left[1:]
