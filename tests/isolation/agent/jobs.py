"""Six jobs with added skills, through the official client, once in each protocol revision."""

import base64
import json
import os
import subprocess
from pathlib import Path

import anyio
import world
from mcp import Client, StdioServerParameters

ADDRESS = world.serve()
ENV = {name: os.environ[name] for name in ["PATH", "SANDBOX_HOME"]}
ENV |= {"HOME": os.getcwd(), "UV_DEFAULT_INDEX": f"{ADDRESS}/simple"}

CHART = """
import collections, csv, pathlib, minibars
totals = collections.Counter()
for _, region, amount in list(csv.reader(open("sales.csv")))[1:]:
    totals[region] += int(amount or 0)
pathlib.Path("chart.png").write_bytes(minibars.png(list(totals.values())))
"""


def sandbox(*words, folder=".", stdin=""):
    subprocess.run(["sandbox", *words], cwd=folder, env=ENV, input=stdin.encode(), check=True)


async def read(client, skill, **rest):
    result = await client.call_tool("read_skill", {"skill_id": skill, **rest})
    assert not result.is_error, result
    return "\n".join(block.text for block in result.content)


async def run(client, skill, command, exit_code=0, **rest):
    result = await client.call_tool("run_command", {"skill_id": skill, "command": command, **rest})
    report = json.loads(result.content[0].text)
    assert (report.get("exit_code"), result.is_error) == (exit_code, exit_code != 0), report
    return report, result.content[1:]


async def profile_and_chart(client, project):
    assert (project / "sales.csv").stat().st_size > 20_000_000
    found = await client.call_tool("search_skills", {"query": "how many empty cells are there"})
    assert found.structured_content["skills"][0]["skill_id"] == "table-profile"
    assert "minibars.png" in await read(client, "table-profile")
    command = 'python3 "$SKILL_DIR/scripts/profile.py" sales.csv'
    report, _ = await run(client, "table-profile", command)
    profile = json.loads(report["stdout"])
    assert (profile["rows"], profile["empty"]) == (world.ROWS, len(range(0, world.ROWS, 997)))

    report, [image] = await run(client, "table-profile", "python3 -", stdin=CHART)
    assert report["changes"]["files"] == [{"path": "chart.png", "change": "added"}]
    assert image.mime_type == "image/png"
    assert base64.b64decode(image.data) == (project / "chart.png").read_bytes()


async def lint_commits(client, _project):
    report, _ = await run(client, "commit-lint", 'sh "$SKILL_DIR/scripts/lint.sh"', exit_code=1)
    assert report["stdout"] == "stuff\n"


async def write_a_report_and_read_it(client, project):
    written = {"args": ["reports/week.md"], "stdin": "## Sales\nUp.\n"}
    result = await client.call_tool(
        "call_skill", {"skill_id": "report-writer.write", "input": written}
    )
    assert not result.is_error, result
    assert (project / "reports/week.md").read_text() == "# Weekly report\n## Sales\nUp.\n"
    report, _ = await run(client, "outline", 'sh "$SKILL_DIR/scripts/headings.sh" reports/week.md')
    assert report["stdout"] == "# Weekly report\n## Sales\n"


async def follow_instructions(client, project):
    assert "references/releases.md" in await read(client, "house-style")
    name = (await read(client, "house-style", path="references/releases.md")).split()[-1]
    await run(client, "house-style", "cat >RELEASE", stdin=name)
    assert (project / "RELEASE").read_text() == "heron-7"


async def call_an_api(client, _project):
    script = 'python3 "$SKILL_DIR/scripts/today.py"'
    report, _ = await run(client, "tides", f"{script} {ADDRESS}/api", exit_code=1)
    assert "sandbox grant tides" in report["advice"][0]

    sandbox("grant", "tides", "--allow-client", "tides")
    assert "$SKILL_CLIENT_TIDES" in await read(client, "tides")
    report, _ = await run(client, "tides", f'{script} "$SKILL_CLIENT_TIDES"')
    assert report["stdout"] == "high water at 14:05\n"
    # If the skill had the key, its environment would show it, or the stars that mask it.
    assert "SKILL_CLIENT_TIDES" in report["stderr"]
    assert world.KEY not in report["stderr"] and "****" not in report["stderr"]
    sandbox("grant", "tides", "--revoke")


async def undo_a_change(client, project):
    before = (project / "sales.csv").read_bytes()
    report, _ = await run(client, "outline", "echo gone >sales.csv; echo new >extra")
    assert (project / "sales.csv").read_text() == "gone\n"
    sandbox(*report["changes"]["undo"].split()[1:], folder=project)
    assert (project / "sales.csv").read_bytes() == before and not (project / "extra").exists()


JOBS = [
    profile_and_chart,
    lint_commits,
    write_a_report_and_read_it,
    follow_instructions,
    call_an_api,
    undo_a_change,
]


async def main():
    world.write_skills("collection")
    sandbox("add", "./collection")
    sandbox("secret", "set", "TIDE_KEY", stdin=world.KEY)
    header = "Authorization: Bearer {{TIDE_KEY}}"
    sandbox("client", "add", "tides", f"{ADDRESS}/api", "--header", header)

    for mode in ["legacy", "auto"]:
        project = Path(f"project-{mode}").resolve()
        world.write_project(project)
        server = StdioServerParameters(
            command="sandbox", args=["mcp", "--workspace", "."], cwd=project, env=ENV
        )
        async with Client(server, mode=mode) as client:
            assert str(project) in client.instructions
            assert all(name in client.instructions for name in world.SKILLS)
            for job in JOBS:
                await job(client, project)
        print(f"{mode}: {len(JOBS)} jobs done")


anyio.run(main)
