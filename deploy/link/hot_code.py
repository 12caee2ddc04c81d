"""Updates a linker script that lists the functions which run, so that they lie side by side.

    python3 deploy/link/hot_code.py deploy/link/gateway.ld BINARY serve --listen 0
    python3 deploy/link/hot_code.py deploy/link/calls.ld BINARY exec ./skill

BINARY is a build with its symbols, for x86-64. Run this as root. It puts a breakpoint on every
function, and adds those that are hit to the list: one group for the helper processes, and one for
the command itself. A server is first given time to start. It removes only the entries that match no
function any more, so runs add up. To begin again, empty the list and run the plainest case first.
docs/performance.md says what each list is for, and which runs it is made from.
"""

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

HEAD = "/* Written by hot_code.py. */\nSECTIONS { .text.hot : {\n"
TAIL = "} } INSERT BEFORE .text;\n"
# A longer prefix matches less code that never runs, but the list is longer and sooner out of date.
PREFIX_LENGTHS = {"gateway.ld": 32, "calls.ld": 80}
START_SECONDS = 8
# More than a minute, to see MQTT's pings and the server's housekeeping.
TRACE_SECONDS = 70

TRACEME, PEEKUSER, POKEUSER, CONT, DETACH, SETOPTIONS, SEIZE = 0, 3, 6, 7, 17, 0x4200, 0x4206
# Trace forks, vforks, clones and execs, and kill the tracees if this program ends.
OPTIONS = 0x2 | 0x4 | 0x8 | 0x10 | 0x100000
EXEC_EVENT = 4
WAIT_ALL = 0x40000000
RIP_OFFSET = 128
BREAKPOINT = 0xCC

libc = ctypes.CDLL(None)
libc.ptrace.argtypes = [ctypes.c_long] * 4
libc.ptrace.restype = ctypes.c_long


def patterns_by_address(binary: Path, length: int) -> dict[int, set[str]]:
    """What matches each function, by its address. Functions that have the same code share one."""
    patterns = defaultdict(set)
    symbols = subprocess.check_output(["nm", "--defined-only", "--print-size", binary], text=True)
    for line in symbols.splitlines():
        match line.split():
            case [address, _, "t" | "T" | "W", symbol]:
                patterns[int(address, 16)].add(pattern(symbol, length))
    return patterns


def pattern(symbol: str, length: int) -> str:
    """Matches the section of the function `symbol` in any build, as it leaves out the hashes."""
    stable = re.sub(r"17h[0-9a-f]{16}E.*|(?<=OUTLINED_FUNCTION).*", "", symbol)
    return ".text*." + re.sub(r"Cs\w+?_", "Cs*_", stable)[:length] + "*"


def with_descendants(pid: int) -> list[int]:
    children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    found = [pid]
    for child in children.split():
        found += with_descendants(int(child))
    return found


def base_of(pid: int) -> int:
    """Where the process has the binary."""
    return int(Path(f"/proc/{pid}/maps").read_text().split("-")[0], 16)


def write(pid: int, address: int, content: bytes) -> None:
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        os.pwrite(memory.fileno(), content, address)


def attach(server: int, binary: Path) -> set[int]:
    """Traces the server and its helpers, and returns their ids. Some may have ended since."""
    seen: set[int] = set()
    traced = set()
    while new := set(with_descendants(server)) - seen:
        seen |= new
        for pid in new:
            with contextlib.suppress(OSError):
                if Path(f"/proc/{pid}/exe").samefile(binary):
                    traced.add(pid)
                    for thread in os.listdir(f"/proc/{pid}/task"):
                        libc.ptrace(SEIZE, int(thread), 0, OPTIONS)
    return traced


def start(command: list[str]) -> tuple[int, set[int]]:
    """Returns the id of the command's process, and those of all that are traced."""
    if command[1] == "serve":
        server = subprocess.Popen(command).pid
        time.sleep(START_SECONDS)
        return server, attach(server, Path(command[0]))
    if not (pid := os.fork()):
        libc.ptrace(TRACEME, 0, 0, 0)
        os.execv(command[0], command)
    # It stops once it has executed the binary, and is left for `trace` to continue.
    os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOWAIT)
    libc.ptrace(SETOPTIONS, pid, 0, OPTIONS)
    return pid, {pid}


def trace(command: list[str], addresses: set[int]) -> tuple[set[int], set[int]]:
    """Those of `addresses` that the command's helpers reach, and those that it reaches itself."""
    process, traced = start(command)
    with open(f"/proc/{process}/mem", "rb", buffering=0) as memory:
        original = os.pread(memory.fileno(), max(addresses) + 1, base_of(process))
    marked = bytearray(original)
    for address in addresses:
        marked[address] = BREAKPOINT
    for pid in traced:
        with contextlib.suppress(OSError, ValueError):
            write(pid, base_of(pid) + min(addresses), bytes(marked[min(addresses) :]))

    by_helpers: set[int] = set()
    by_itself: set[int] = set()
    end = time.monotonic() + TRACE_SECONDS
    while time.monotonic() < end:
        pid, status = os.waitpid(-1, WAIT_ALL)
        if not os.WIFSTOPPED(status):
            if pid == process:
                break
            continue
        event = status >> 16
        passed_signal = 0 if event or os.WSTOPSIG(status) == signal.SIGSTOP else os.WSTOPSIG(status)
        if passed_signal == signal.SIGTRAP:
            with contextlib.suppress(OSError, ValueError):
                base = base_of(pid)
                address = libc.ptrace(PEEKUSER, pid, RIP_OFFSET, 0) - 1 - base
                if address in addresses:
                    is_itself = Path(f"/proc/{process}/task/{pid}").exists()
                    (by_itself if is_itself else by_helpers).add(address)
                    write(pid, base + address, original[address : address + 1])
                    libc.ptrace(POKEUSER, pid, RIP_OFFSET, base + address)
            passed_signal = 0
        libc.ptrace(DETACH if event == EXEC_EVENT else CONT, pid, 0, passed_signal)
    return by_helpers, by_itself


def main() -> None:
    script = Path(sys.argv[1])
    command = sys.argv[2:]
    patterns = patterns_by_address(Path(command[0]), PREFIX_LENGTHS[script.name])
    reached = trace(command, set(patterns))

    groups = [set(group.split()) for group in re.findall(r"\*\(([^)]*)", script.read_text())]
    groups += [{name for address in group for name in patterns[address]} for group in reached]
    unlisted = {name for names in patterns.values() for name in names}
    text = HEAD
    for group in groups:
        if names := group & unlisted:
            text += "\n".join(["*(", *sorted(names), ")\n"])
            unlisted -= names
    script.write_text(text + TAIL)


if __name__ == "__main__":
    main()
