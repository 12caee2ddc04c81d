"""Gives widely used programs a small real job, outside the sandbox and at each level inside.

    python3 tests/programs.py target/release/sandbox --prefix DIR [--write] [NAME...]

The jobs are in programs.toml. It exits with 0 if each has the same result at `full` as outside, and
at `landlock` either has that result or fails with a cause from the sandbox. With --write, it puts
their rows in docs/compatibility.md. Started as root, it runs everything as nobody.

It needs these Debian packages:
    bubblewrap chromium clang default-jdk-headless ffmpeg gcc ghostscript git gnuplot-nox golang-go
    graphviz imagemagick junit5 libmaven-compiler-plugin-java libmaven-resources-plugin-java
    libreoffice-calc make maven nodejs pandoc perl php-cli php-mbstring php-sqlite3 php-xml
    poppler-utils python3 r-base-core ruby rustc sox sqlite3 tesseract-ocr texlive-latex-base
DIR is a prefix that any user can read, with conda-forge's bun, deno and dotnet-sdk.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
PAGE = HERE.parent / "docs/compatibility.md"
BEGIN = "<!-- tests/programs.py writes this table -->\n"
END = "<!-- end of the table -->\n"
HEAD = "| Program | Job | Flags | `full` | `landlock` |\n|---|---|---|---|---|\n"
LEVELS = {
    "full": [],
    "landlock": ["bwrap", "--unshare-user", "--disable-userns", "--dev-bind", "/", "/"],
}
NOBODY = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}
TIMED_OUT = 124
SAME = "same"


class Broken(Exception):
    """A command that ran outside the sandbox failed."""


@dataclass
class Verdict:
    text: str
    has_cause: bool = False
    log: str = ""


class Trial:
    """One run of one job, with folders of its own."""

    def __init__(self, job, options, parent):
        self.job = job
        self.options = options
        self.folder = Path(tempfile.mkdtemp(dir=parent))
        self.work = self.folder / "work"
        for name in ("work", "home", "tmp"):
            (self.folder / name).mkdir()
        for name, text in job.get("files", {}).items():
            (self.work / name).parent.mkdir(parents=True, exist_ok=True)
            (self.work / name).write_text(text)
        if NOBODY:
            for path in [self.folder, *self.folder.rglob("*")]:
                os.chown(path, NOBODY["user"], NOBODY["group"])
        if "prepare" in job:
            self.outside(job["prepare"])

    def start(self, command, **variables):
        return subprocess.run(
            command,
            check=False,
            cwd=self.work,
            env={
                "PATH": "/usr/bin:/bin",
                "LANG": "C.UTF-8",
                "HOME": str(self.folder / "home"),
                **variables,
            },
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            # The sandbox's own timeout comes first.
            timeout=self.options.timeout + 20,
            **NOBODY,
        )

    def outside(self, script):
        """What the script prints. It has no network, and leaves no process and nothing in /tmp."""
        command = ["bwrap", "--unshare-net", "--unshare-pid", "--die-with-parent"]
        command += ["--dev-bind", "/", "/", "--proc", "/proc", "--tmpfs", "/tmp"]
        command += ["--bind", self.folder, self.folder, "sh", "-c", script]
        variables = {"TMPDIR": str(self.folder / "tmp")}
        if "PREFIX" in self.job.get("flags", ""):
            prefix = self.options.prefix
            variables |= {"PATH": f"{prefix}/bin:/usr/bin:/bin", "CONDA_PREFIX": str(prefix)}
        try:
            ended = self.start(command, **variables)
        except subprocess.TimeoutExpired:
            raise Broken(f"{script!r} hangs") from None
        if ended.returncode != 0:
            raise Broken(f"{script!r} exited with {ended.returncode}\n{ended.stdout}{ended.stderr}")
        return ended.stdout

    def result(self, stdout):
        return self.outside(self.job["read"]) if "read" in self.job else stdout

    def reference(self):
        result = self.result(self.outside(self.job["run"]))
        if self.job["expect"] not in result:
            raise Broken(f"{result!r} lacks {self.job['expect']!r}")
        return result

    def inside(self, level, reference):
        flags = self.job.get("flags", "").split()
        flags = [self.options.prefix if flag == "PREFIX" else flag for flag in flags]
        if level == "full":
            # Or else a host without namespaces would fill both columns at `landlock`.
            policy = self.folder / "full.toml"
            policy.write_text('extends = "default"\nisolation = "full"\n')
            flags += ["--policy", policy]
        command = [*LEVELS[level], self.options.sandbox, "run", "--workspace", ".", *flags]
        command += ["--timeout", f"{self.options.timeout}s", "--", "sh", "-c", self.job["run"]]
        try:
            ended = self.start(command, SANDBOX_HOME=str(self.folder / "state"))
        except subprocess.TimeoutExpired:
            return Verdict("hangs")
        log = ended.stdout + ended.stderr
        if ended.returncode == TIMED_OUT:
            return Verdict("hangs", log=log)
        if ended.returncode != 0:
            if found := cause(ended.stderr):
                return Verdict(f"fails: {found}", True, log)
            return Verdict("fails with no cause", log=log)
        try:
            result = self.result(ended.stdout)
        except Broken as error:
            return Verdict("gives no result", log=f"{log}{error}")
        if result != reference:
            return Verdict("differs", log=f"{log}outside: {reference!r}\ninside: {result!r}")
        return Verdict(SAME)


def cause(stderr):
    """A file that the sandbox says it denied, or else its first refusal, or its reason for that."""
    if file := re.search(r"^sandbox: Denied: file (\S+) \(--", stderr, re.MULTILINE):
        return f"refused {file[1]}"
    pattern = r"^sandbox: It was (refused .*?)[,.] (?:which may be why: a program (.*?) on a host)?"
    found = re.search(pattern, stderr, re.MULTILINE)
    # Temporary names end in random letters, which would change the table at each run.
    return found and (found[2] or re.sub(r"\.\w{6}$", ".XXXXXX", found[1]))


def compare(name, job, options, parent):
    """The verdict at each level, each of which is also printed."""
    reference = Trial(job, options, parent).reference()
    verdicts = {}
    for level in LEVELS:
        trial = Trial(job, options, parent)
        began = time.monotonic()
        verdict = verdicts[level] = trial.inside(level, reference)
        print(f"{name} at {level}, {time.monotonic() - began:.1f}s: {verdict.text}", flush=True)
        for line in verdict.log.splitlines()[-12:]:
            print(f"    {line[:300]}", flush=True)
    return verdicts


def row(name, job, verdicts):
    flags = f"`{job['flags']}`" if "flags" in job else ""
    cells = [name, job["job"], flags, *(verdict.text for verdict in verdicts.values())]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"


def write_table(names, new_rows):
    """Replaces the rows of the jobs that ran, and keeps those of the others."""
    before, rest = PAGE.read_text().split(BEGIN)
    table, after = rest.split(END)
    rows = {line.split("|")[1].strip(): line for line in table.splitlines(keepends=True)} | new_rows
    table = HEAD + "".join(rows[name] for name in names if name in rows)
    PAGE.write_text(before + BEGIN + table + END + after)


def read_options(jobs):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sandbox", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help="run only these jobs")
    parser.add_argument("--prefix", type=os.path.abspath, metavar="DIR", help="the conda prefix")
    parser.add_argument("--timeout", type=int, default=60, help="seconds before a job is a hang")
    parser.add_argument("--write", action="store_true", help="put the rows in the docs")
    options = parser.parse_intermixed_args()
    options.names = options.names or list(jobs)
    for name in options.names:
        if name not in jobs:
            parser.error(f"there is no job {name!r}; there are {', '.join(jobs)}")
        if "PREFIX" in jobs[name].get("flags", "") and not options.prefix:
            parser.error(f"{name} needs --prefix")
    return options


def main():
    jobs = tomllib.loads((HERE / "programs.toml").read_text())
    options = read_options(jobs)
    rows = {}
    failed = []
    with tempfile.TemporaryDirectory() as parent:
        # nobody may be unable to reach the build folder.
        Path(parent).chmod(0o755)
        options.sandbox = shutil.copy(options.sandbox, parent)
        for name in options.names:
            try:
                verdicts = compare(name, jobs[name], options, parent)
            except Broken as error:
                print(f"{name} fails outside the sandbox: {error}", flush=True)
                failed.append(name)
                continue
            rows[name] = row(name, jobs[name], verdicts)
            full, landlock = verdicts.values()
            if full.text != SAME or not (landlock.text == SAME or landlock.has_cause):
                failed.append(name)
    if options.write:
        write_table(jobs, rows)
    if failed:
        sys.exit(f"{len(failed)} of {len(options.names)} jobs failed: {', '.join(failed)}")
    print(f"{len(options.names)} jobs passed")


if __name__ == "__main__":
    main()
