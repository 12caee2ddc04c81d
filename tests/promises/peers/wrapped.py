"""wrapped.py BINARY NODE FOLDER: the filesystem server is told of all of FOLDER, and granted a part."""

import sys
from pathlib import Path

import anyio
from mcp import Client, StdioServerParameters

BINARY, NODE, FOLDER = sys.argv[1:]


async def main():
    grants = ["--runtime", NODE, "--allow-write", f"{FOLDER}/granted"]
    command = ["run", *grants, "--", "mcp-server-filesystem", FOLDER]
    with anyio.fail_after(60):
        async with Client(
            StdioServerParameters(command=BINARY, args=command), mode="legacy"
        ) as client:
            read = await client.call_tool("read_text_file", {"path": f"{FOLDER}/granted/a"})
            assert read.content[0].text == "yes", read
            assert (
                await client.call_tool("read_text_file", {"path": f"{FOLDER}/other/b"})
            ).is_error
            for folder in ["granted", "other"]:
                await client.call_tool(
                    "write_file", {"path": f"{FOLDER}/{folder}/new", "content": ""}
                )
    assert [path.parent.name for path in Path(FOLDER).glob("*/new")] == ["granted"]


anyio.run(main)
