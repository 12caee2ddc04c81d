"""Runs CPython's own tests inside the sandbox and outside, and prints each that differs.

As root, with Debian's libpython3.11-testsuite and bubblewrap:

    python3 tests/cpython.py target/release/sandbox [--level landlock] [--outside FILE] [MODULE...]

Everything runs as nobody, in PID and network namespaces with only a loopback interface. At the end
it counts the differences by their cause, which is the error without its paths and numbers.
"""

import argparse
import json
import re
import shutil
import subprocess
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from xml.etree import ElementTree

SUITE = Path("/usr/lib/python3.11/test")
# Network tests, those that need a display, and slow ones that only compute or repeat others.
LEFT_OUT = re.compile(
    r".*net$|test_(ssl|tk|ttk.*|tix|tcl|idle|turtle|gdb|lib2to3|tools|regrtest|venv|ensurepip|cppext"
    r"|distutils|peg_generator|multiprocessing_(spawn|forkserver)|zipfile64|tokenize|unparse"
    r"|compileall|decimal|pickle|datetime|weakref|unicodedata|codecencodings.*|buffer|statistics)$"
)
# These mostly wait, for a minute or more. They start first, so that no run ends with one of them.
SLOW = re.compile(
    r"test_(asyncio|concurrent_futures|multiprocessing_fork|signal|socket|subprocess|io|imaplib)$"
)
# Without these, four modules end early, and none of their tests can be compared.
GRANTS = ["--memory", "1GiB", "--allow-syscall", "chroot"]
LEVELS = {
    "full": [],
    "landlock": ["bwrap", "--unshare-user", "--disable-userns", "--dev-bind", "/", "/"],
}
AS_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
# Many kernels lack UDP-Lite, and a network namespace does not confine VSOCK.
IGNORED = ["*UDPLITE*", "*VSOCK*"]
# At `landlock` these wait for ever for a TCP server. They count as absent, and their modules go on.
HANGING = ["*PicklingConnections*", "test_drain_raises"]
SCRIPT = 'cd "$HOME"; /usr/bin/python3 -m test --junit-xml report.xml "$@" >&2; cat report.xml'


def outcomes(prefix, module, ignored):
    """Each test's outcome, and the message that goes with it."""
    # Without namespaces some modules hang, so the timeout is no longer than it must be.
    timeout = 240 if SLOW.match(module) else 45
    command = [*prefix, "sh", "-c", SCRIPT, "sh", f"--timeout={timeout}", module]
    command += [f"--ignore={pattern}" for pattern in ignored]
    report = subprocess.run(
        command, check=False, cwd="/", stdin=subprocess.DEVNULL, capture_output=True
    )
    if not report.stdout:
        return {module: ("crashed", report.stderr.decode(errors="replace")[-400:])}
    found = {}
    # A test's output can hold control characters, which the report has unescaped.
    text = re.sub(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]", b"?", report.stdout)
    for case in ElementTree.fromstring(text).iter("testcase"):
        # A test with a failed subtest has an empty entry, so it counts as absent.
        if "name" not in case.attrib:
            continue
        verdicts = [child for child in case if child.tag in ("failure", "error", "skipped")]
        found[case.get("name")] = next(
            ((child.tag, child.get("message") or child.text or "") for child in verdicts),
            ("passed", ""),
        )
    return found


def run_as_nobody(module, sandbox, ignored):
    """Runs a module under the command `sandbox`, which may be empty."""
    with tempfile.TemporaryDirectory() as home:
        Path(home).chmod(0o777)
        prefix = ["unshare", "--net", "--pid", "--fork", "--mount-proc"]
        prefix += ["sh", "-c", 'ip link set lo up && "$@"', "sh", *AS_NOBODY]
        prefix += ["env", "-i", "--default-signal", f"HOME={home}", f"TMPDIR={home}"]
        prefix += ["PATH=/usr/bin:/bin", "LANG=C.UTF-8"]
        return outcomes([*prefix, *sandbox], module, ignored)


def cause(before, after, message):
    """What two differences of one kind have in common."""
    if after == "absent":
        return "absent: a subtest failed, or its module or class ended early"
    if after == "passed":
        return f"passed inside, and was {before} outside"
    lines = message.strip().splitlines() or [""]
    line = lines[-1] if after == "crashed" else lines[0]
    if errno := re.search(r"\[Errno \d+\] [\w -]+", line):
        return f"{after}: {errno[0]}"
    return f"{after}: {re.sub(r'(/[^ ]+)|0x[0-9a-f]+|[0-9]+', '…', line)[:100]}"


def print_summary(causes):
    for text, modules in sorted(causes.items(), key=lambda item: -item[1].total()):
        where = ", ".join(f"{module} {count}" for module, count in modules.most_common(6))
        more = f" and {len(modules) - 6} more" if len(modules) > 6 else ""
        print(f"{modules.total():6}  {text}  ({where}{more})")


def read_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sandbox", type=Path)
    parser.add_argument("modules", nargs="*", metavar="MODULE")
    parser.add_argument("--level", choices=LEVELS, default="full")
    parser.add_argument(
        "--outside",
        type=Path,
        metavar="FILE",
        help="keep the outcomes outside in this file, and run no module outside that it has",
    )
    parser.add_argument("--jobs", type=int, default=4, help="modules at once")
    return parser.parse_intermixed_args()


def compare_all(options, sandbox):
    everything = sorted({path.stem for path in SUITE.glob("test_*")})
    modules = options.modules or [name for name in everything if not LEFT_OUT.match(name)]
    modules.sort(key=lambda name: not SLOW.match(name))
    kept = {}
    if options.outside and options.outside.exists():
        kept = dict(json.loads(line) for line in options.outside.read_text().splitlines())

    ignored = IGNORED + (HANGING if options.level == "landlock" else [])

    def compare(module):
        outside = kept.get(module) or run_as_nobody(module, [], IGNORED)
        return module, outside, run_as_nobody(module, sandbox, ignored)

    began = time.monotonic()
    same = 0
    causes = defaultdict(Counter)
    with ThreadPoolExecutor(options.jobs) as pool:
        for done in as_completed(pool.submit(compare, module) for module in modules):
            module, outside, inside = done.result()
            if not outside:
                print(f"{module}: no test ran outside", flush=True)
            elif options.outside and not kept.get(module):
                with options.outside.open("a") as file:
                    print(json.dumps([module, outside]), file=file)
            for name in sorted(outside | inside):
                before, _ = outside.get(name, ("absent", ""))
                after, why = inside.get(name, ("absent", ""))
                if before == after:
                    same += 1
                    continue
                causes[cause(before, after, why)][module] += 1
                if after != "absent" or module not in inside:
                    print(f"{name}: {before} outside, {after} inside: {why[:400]!r}", flush=True)
    print_summary(causes)
    different = sum(modules.total() for modules in causes.values())
    print(
        f"{len(modules)} modules at {options.level} in {time.monotonic() - began:.0f}s:"
        f" {same} same, {different} different"
    )


def main():
    options = read_options()
    with tempfile.TemporaryDirectory() as folder:
        # nobody may be unable to reach the build folder.
        Path(folder).chmod(0o755)
        binary = shutil.copy(options.sandbox, folder)
        compare_all(options, [*LEVELS[options.level], binary, "run", *GRANTS, "--"])


if __name__ == "__main__":
    main()
