"""client.py BINARY URL TOKEN: the official MCP client, over both transports and revisions."""

import sys
from pathlib import Path

import anyio
import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp.types import ElicitResult

BINARY, URL, TOKEN = sys.argv[1:]


def transport(name):
    if name == "stdio":
        home = {"SANDBOX_HOME": str(Path("home").resolve())}
        return StdioServerParameters(command=BINARY, args=["mcp", "skills"], env=home)
    http = httpx2.AsyncClient(
        headers={"Authorization": f"Bearer {TOKEN}"}, trust_env=False, timeout=30
    )
    return streamable_http_client(f"{URL}/mcp", http_client=http)


def add_skill(name):
    Path("skills", name).mkdir()
    Path("skills", name, "skill.toml").write_text(f"id = '{name}'\ncommand = ['echo', '1']")


async def converse(name, mode):
    answers, changed = ["decline", "accept"], anyio.Event()

    async def ask_user(_context, question):
        assert "Run pay" in question.message
        return ElicitResult(action=answers.pop(0), content={"confirm": True})

    async def hear(message):
        if "tools/list_changed" in str(message):
            changed.set()

    async with Client(
        transport(name), mode=mode, elicitation_callback=ask_user, message_handler=hear
    ) as client:
        assert {"math__echo", "pay"} <= {tool.name for tool in (await client.list_tools()).tools}
        assert (await client.call_tool("math__echo", {"n": 2**70})).structured_content == {
            "n": 2**70
        }
        failed = await client.call_tool("math__echo", {})
        assert failed.is_error and "INVALID_OUTPUT" in failed.content[0].text
        assert [(await client.call_tool("pay", {})).is_error for _ in range(2)] == [True, False]
        with anyio.move_on_after(1):
            await client.call_tool("slow", {})

        new = f"{name}-{mode}"
        if mode == "legacy":
            add_skill(new)
            await changed.wait()
        else:
            async with client.listen(tools_list_changed=True) as changes:
                add_skill(new)
                await anext(aiter(changes))
        while new not in {
            tool.name for tool in (await client.list_tools(cache_mode="refresh")).tools
        }:
            await anyio.sleep(0.1)
        print(name, client.protocol_version)


async def main():
    for name in ["stdio", "http"]:
        for mode in ["legacy", "auto"]:
            with anyio.fail_after(60):
                await converse(name, mode)


anyio.run(main)
