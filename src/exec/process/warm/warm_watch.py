"""Notices if a script's preamble, which runs before its call, would have gone otherwise in the call."""

import builtins
import io
import os
import posix
import stat
import sys
from posix import stat as unwatched_stat

# What the preamble finds on stdin, so that a read shows.
BAIT = b"\n"
PATH_FUNCTIONS = ["stat", "lstat", "access", "open", "readlink", "mkdir", "rename", "replace"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any


class Stamps:
    """What each path was when the preamble first used it."""

    def __init__(self, *, are_listed: bool) -> None:
        self.are_listed = are_listed
        self.first: dict[str, tuple[int, ...] | None] = {}

    def take(self, path: str) -> "tuple[int, ...] | None":
        try:
            status = unwatched_stat(path)
        except (OSError, ValueError):
            return None
        if self.are_listed or stat.S_ISREG(status.st_mode):
            return status.st_dev, status.st_ino, status.st_ctime_ns, status.st_size
        return status.st_dev, status.st_ino

    def note(self, path: str) -> None:
        if path not in self.first and not path.startswith("/proc/"):
            self.first[path] = self.take(path)

    def note_failure(self, path: str, error: OSError) -> None:
        """Unless only the file itself is missing, the cause may be a cover over its folder."""
        folder = os.path.dirname(path.rstrip("/")) or "."
        if not isinstance(error, FileNotFoundError) or self.take(folder) is None:
            self.note(folder)

    def renew(self, folders: "tuple[str, ...]") -> None:
        for path in list(self.first):
            if f"{os.path.abspath(path)}/".startswith(folders):
                self.first[path] = self.take(path)

    def still_hold(self) -> bool:
        return all(self.take(path) == first for path, first in list(self.first.items()))


class WatchedFunction:
    """Stands in for a function that takes a path, and notes each path."""

    def __init__(self, function: "Callable[..., Any]", stamps: Stamps) -> None:
        self.function = function
        self.stamps = stamps

    def __call__(self, *arguments: "Any", **keywords: "Any") -> "Any":
        path = arguments[0] if arguments else keywords.get("path", keywords.get("file", "."))
        if not isinstance(path, (str, bytes, os.PathLike)):
            return self.function(*arguments, **keywords)
        path = os.fsdecode(path)
        self.stamps.note(path)
        try:
            return self.function(*arguments, **keywords)
        except OSError as error:
            self.stamps.note_failure(path, error)
            raise

    def __getattr__(self, name: str) -> "Any":
        return getattr(self.function, name)

    # Libraries look functions up in sets such as `os.supports_dir_fd`.
    def __eq__(self, other: object) -> bool:
        return self.function == other

    def __hash__(self) -> int:
        return hash(self.function)


class WatchedArguments(list):  # type: ignore[type-arg]
    """Stands in for `sys.argv` or `sys.orig_argv`, and notes any use of more than its first item."""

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
        # What changes in these is the preamble's own doing, such as a cache that it builds.
        self.private = tuple(f"{os.environ[name]}/" for name in ["HOME", "TMPDIR", "SKILL_OUT"])
        self.opened = Stamps(are_listed=False)
        self.listed = Stamps(are_listed=True)
        self.arguments: list[WatchedArguments] = []
        # Each original, by the id of what stands in for it.
        self.originals: dict[int, tuple[object, object]] = {}
        for name in {"argv", "orig_argv"} & set(vars(sys)):
            self.arguments.append(WatchedArguments(getattr(sys, name)))
            self.replace(sys, name, self.arguments[-1])
        for module, names, stamps in [
            (os, PATH_FUNCTIONS, self.opened),
            (os, ["listdir", "scandir"], self.listed),
            (builtins, ["open"], self.opened),
            (io, ["open"], self.opened),
            # The import system calls this for each module's file.
            (posix, ["stat"], self.opened),
        ]:
            for name in names:
                self.replace(module, name, WatchedFunction(getattr(module, name), stamps))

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
        for folder in sys.path:
            self.listed.note(folder or ".")
        self.opened.renew(self.private)
        self.listed.renew(self.private)

    def has_seen_use(self) -> bool:
        """Whether the preamble has used the arguments, or has left the call's folder."""
        return any(words.is_used for words in self.arguments) or os.getcwd() != self.cwd

    def still_holds(self) -> bool:
        return self.opened.still_hold() and self.listed.still_hold()

    def add_arguments(self, arguments: "list[str]") -> None:
        """Adds them to the originals too. A package may have kept either."""
        for words in self.arguments:
            original: Any = self.originals[id(words)][1]
            original.extend(arguments)
            words.extend(arguments)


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
