"""Waits for one call of a Python script, with the script's imports done.

    python3 [OPTION]... warm.py python3 [OPTION]... (SCRIPT | -m MODULE | -c CODE [FOLDER MODULE])

The words after this file's name are the start of the call's own command line. The rest of it comes
first on stdin. The last form is how a module is run in a workspace.

Only the script's preamble runs ahead. If that fails, or used something that the call changes, this
process marks itself unfit. If it gets the call all the same, it executes the call's command line.

Every module that these files import is built in or already loaded, so none can be the skill's. The
syntax is that of Python 3.6, which must get as far as a cold start.
"""

# ruff: noqa: S102, BLE001
# Running a script, and taking whatever it raises, is the purpose of this file.

import builtins
import os
import sys

# The fields that the interpreter gives `__main__`, in its order.
MAIN_FIELDS = [name for name in list(globals()) if name.startswith("__")]
LENGTH_DIGITS = 10
# Whether the interpreter would set a script up as `prepare` does.
IS_SUPPORTED = sys.hexversion >= 0x03090000 and not getattr(sys.flags, "safe_path", False)
# argparse imports these when it is first used, which takes longer than most short scripts do.
ARGPARSE_IMPORTS = "import locale\nimport shutil"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, FrameType

writes_no_bytecode = sys.dont_write_bytecode
sys.dont_write_bytecode = True
sys.path.insert(0, os.path.dirname(__file__))
from warm_exit import QuickExit
from warm_preamble import Preamble, read
from warm_watch import HeldStreams, Watch

del sys.path[0]
sys.dont_write_bytecode = writes_no_bytecode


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

    preamble = Preamble()
    quick_exit = QuickExit(preamble.is_own)
    main = sys.modules["__main__"] = type(sys)("__main__")
    vars(main).update(fields)
    references = sys.getrefcount(main), sys.getrefcount(vars(main))
    code = preamble.run(source, path, vars(main))
    if module:
        preamble.look_into(module)
    if "argparse" in vars(main):
        preamble.import_leading(ARGPARSE_IMPORTS, "<string>")
    # A package that has kept `__main__` must not be left with another than the script's.
    if references == (sys.getrefcount(main), sys.getrefcount(vars(main))):
        quick_exit.freeze()
    return code


def read_exactly(length: int) -> bytes:
    content = b""
    while len(content) < length:
        content += os.read(0, length - len(content)) or sys.exit(1)
    return content


def mark(name: str) -> None:
    """Tells the server something by making a file. `StandIn` in the runner says what each means."""
    os.close(os.open(os.path.join(os.path.dirname(__file__), name), os.O_CREAT, 0o444))


def restart_logging_clock() -> None:
    """`%(relativeCreated)d` counts from the import of `logging`."""
    logging = sys.modules.get("logging")
    started = getattr(logging, "_startTime", None)
    if started is not None:
        time = sys.modules["time"]
        vars(logging)["_startTime"] = time.time_ns() if isinstance(started, int) else time.time()


def wait_for_call() -> "CodeType":
    """Returns the code to run as `__main__`, unless it starts the call cold."""
    del sys.modules["warm_exit"], sys.modules["warm_preamble"], sys.modules["warm_watch"]
    command = sys.argv[1:]
    environment = dict(os.environb)
    words = command[1:]
    while words[0] in {"-u", "-B"}:
        del words[0]
    sys.argv[:] = [words[0], *words[2:]]
    if hasattr(sys, "orig_argv"):
        sys.orig_argv[:] = command

    streams = HeldStreams()
    watch = Watch()
    try:
        code = prepare(words) if IS_SUPPORTED else None
    except BaseException:
        code = None
    watch.end()
    written = streams.end()
    if written is None or watch.has_seen_use():
        code = None
    mark("warm_waiting" if code else "warm_unfit")

    *arguments, _ = map(os.fsdecode, read_exactly(int(read_exactly(LENGTH_DIGITS))).split(b"\0"))
    # A workspace is at this path only now.
    os.chdir(watch.cwd)
    if code is None or written is None or not watch.still_holds():
        mark("warm_unfit")
        os.execve(sys.executable, command + arguments, environment)
    for number, content in enumerate(written, 1):
        if content:
            os.write(number, content)
    restart_logging_clock()
    watch.add_arguments(arguments)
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


def is_for_module(frame: "FrameType") -> bool:
    return "_run_module_as_main" in frame.f_code.co_names


run(wait_for_call())
