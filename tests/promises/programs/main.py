import asyncio
import multiprocessing
import os
import sqlite3
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor


def square(number):
    return number * number


async def ping():
    async def answer(reader, writer):
        writer.write(await reader.readline())
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        writer.write(b"ping\n")
        return (await reader.readline()).decode().strip()


if __name__ == "__main__":
    with ThreadPoolExecutor(16) as threads:
        print("threads", sum(threads.map(abs, range(100))))
    print("subprocess", subprocess.check_output(["echo", "hi"], text=True).strip(), flush=True)
    # A fork server needs a named socket, which a granted path rules out before Landlock ABI 9.
    for method in ["fork", "spawn"]:
        with multiprocessing.get_context(method).Pool(3) as pool:
            print(method, sum(pool.map(square, range(10))), flush=True)
    print("asyncio", asyncio.run(ping()))
    with tempfile.TemporaryDirectory() as folder:
        database = sqlite3.connect(f"{folder}/test.db")
        database.executescript("pragma journal_mode = wal; create table t as select 42")
        print("sqlite3", *database.execute("select * from t").fetchone())
    controller, terminal = os.openpty()
    os.write(terminal, b"ok")
    print("pty", os.read(controller, 2).decode())
