"""Spares a script the garbage collection of its packages' objects, which is most of a short call.

Python collects everything as it exits, and that is what closes the files that a script left open.
Frozen objects are left out, but so is all that they refer to, as a type hint's cache refers to a
class of the script's. So they stay frozen only if nothing of the script's is left without them.
"""

import atexit
import gc
import io
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class QuickExit:
    def __init__(self, is_own: "Callable[[str], bool]") -> None:
        """Call this before the preamble runs, so that its handler runs after all others."""
        self.is_own = is_own
        self.frozen_modules: set[str] = set()
        self.standard_streams = unclosed()
        atexit.register(self.collect)

    def freeze(self) -> None:
        """Freezes all that exists by now, unless a package has something to close."""
        gc.collect()
        if unclosed().keys() - self.standard_streams.keys():
            return
        # `__main__` is replaced, so that it is not frozen.
        fields = vars(sys.modules.pop("__main__"))
        self.frozen_modules.update(sys.modules)
        gc.freeze()
        sys.modules["__main__"] = type(sys)("__main__")
        vars(sys.modules["__main__"]).update(fields)
        fields.clear()

    def collect(self) -> None:
        if not self.frozen_modules:
            return
        try:
            # As in Python's own exit, a first collection sorts each file before its descriptor.
            # Otherwise the descriptor is closed first, and the file's buffer is lost.
            gc.collect()
            dropped = self.drop_own_modules()
            gc.collect()
            if any(id(left) in dropped or needs_closing(left) for left in gc.get_objects()):
                gc.unfreeze()
        except BaseException:  # noqa: BLE001 (the script's objects can raise anything)
            gc.unfreeze()

    def drop_own_modules(self) -> "set[int]":
        """Drops them as Python is about to, and returns the ids of their globals."""
        dropped = set()
        for name in [name for name in sys.modules if name not in self.frozen_modules]:
            fields = object.__getattribute__(sys.modules[name], "__dict__")
            if name == "__main__" or self.is_own(fields.get("__file__") or ""):
                dropped.add(id(fields))
                del sys.modules[name]
        return dropped


def unclosed() -> "dict[int, object]":
    return {id(value): value for value in gc.get_objects() if needs_closing(value)}


def needs_closing(value: object) -> bool:
    if not hasattr(type(value), "__del__") or type(value) in {io.BytesIO, io.StringIO}:
        return False
    return not (isinstance(value, io.IOBase) and value.closed)
