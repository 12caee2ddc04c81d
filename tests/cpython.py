"""Runs CPython's own tests inside the sandbox and outside, and prints each that differs.

As root, with Debian's libpython3.11-testsuite:  tests/cpython.py target/release/sandbox [MODULE...]
Outside, they run as nobody, in PID and network namespaces with only a loopback interface.
"""

import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

SUITE = Path("/usr/lib/python3.11/test")
# Network tests, those that need a display, and slow ones that only compute or repeat others.
LEFT_OUT = re.compile(
    r".*net$|test_(ssl|tk|ttk.*|tix|tcl|idle|turtle|gdb|lib2to3|tools|regrtest|venv|ensurepip|cppext"
    r"|distutils|peg_generator|multiprocessing_(spawn|forkserver)|zipfile64|tokenize|unparse"
    r"|compileall|decimal|pickle|datetime|weakref|unicodedata|codecencodings.*|buffer|statistics)$"
)
# Without these, four modules end early, and none of their tests can be compared.
GRANTS = ["--memory", "1GiB", "--allow-syscall", "chroot"]
SCRIPT = (
    'cd "$HOME"; /usr/bin/python3 -m test --timeout 240 --junit-xml report.xml "$0" >&2;'
    " cat report.xml"
)


def outcomes(prefix, module):
    command = [*prefix, "sh", "-c", SCRIPT, module]
    report = subprocess.run(command, check=False, stdin=subprocess.DEVNULL, capture_output=True)
    if not report.stdout:
        return {module: ("crashed", report.stderr.decode(errors="replace")[-200:])}
    found = {}
    for case in ElementTree.fromstring(report.stdout).iter("testcase"):
        verdicts = [child for child in case if child.tag in ("failure", "error", "skipped")]
        found[case.get("name", module)] = next(
            ((child.tag, child.get("message") or child.text or "") for child in verdicts),
            ("passed", ""),
        )
    return found


def compare(module):
    with tempfile.TemporaryDirectory() as home:
        Path(home).chmod(0o777)
        prefix = ["unshare", "--net", "--pid", "--fork", "--mount-proc"]
        prefix += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]
        prefix += ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
        prefix += [
            "env",
            "-i",
            "--default-signal",
            f"HOME={home}",
            f"TMPDIR={home}",
            "PATH=/usr/bin:/bin",
            "LANG=C.UTF-8",
        ]
        outside = outcomes(prefix, module)
    return outside, outcomes([sys.argv[1], "run", *GRANTS, "--"], module)


def main():
    everything = sorted(path.stem for path in SUITE.glob("test_*"))
    modules = sys.argv[2:] or [name for name in everything if not LEFT_OUT.match(name)]
    counts = Counter()
    with ThreadPoolExecutor(4) as pool:
        for outside, inside in pool.map(compare, modules):
            for name in sorted(outside | inside):
                before, _ = outside.get(name, ("absent", ""))
                after, why = inside.get(name, ("absent", ""))
                counts["same" if before == after else "different"] += 1
                if before != after:
                    print(f"{name}: {before} outside, {after} inside: {why[:200]!r}", flush=True)
    print(f"{len(modules)} modules: {counts['same']} same, {counts['different']} different")


if __name__ == "__main__":
    main()
