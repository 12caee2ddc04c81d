"""agent.py PROJECT SKILL COMMAND: reads an added skill, and runs a command with it."""

import asyncio
import json
import os
import sys

from mcp import Client, StdioServerParameters
from mcp.types import TextContent


async def call(client: Client, tool: str, **arguments: str) -> str:
    result = await client.call_tool(tool, arguments)
    return "\n".join(block.text for block in result.content if isinstance(block, TextContent))


async def main(project: str, skill: str, command: str) -> None:
    server = StdioServerParameters(
        command="sandbox", args=["mcp", "--workspace", project], env=dict(os.environ)
    )
    async with Client(server) as client:
        # Give these, and the tools of client.list_tools(), to your model.
        print(client.instructions)

        # It then makes calls such as these two.
        print(await call(client, "read_skill", skill_id=skill))
        report = json.loads(await call(client, "run_command", skill_id=skill, command=command))

    if "error" in report:
        sys.exit(report["error"]["message"])
    print(f"exit {report['exit_code']}: {report['stdout']}{report['stderr']}", end="")
    changes = report.get("changes", {})
    if changes.get("applied"):
        for file in changes["files"]:
            print(file["change"], file["path"])


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
