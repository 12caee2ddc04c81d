import asyncio
import multiprocessing
import os
import shutil
import sqlite3
import subprocess
import sys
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


async def child():
    process = await asyncio.create_subprocess_exec("echo", "hi", stdout=subprocess.PIPE)
    return (await process.communicate())[0].decode().strip()


def at_any_level():
    with ThreadPoolExecutor(16) as threads:
        print("threads", sum(threads.map(abs, range(100))))
    print("subprocess", subprocess.check_output(["echo", "hi"], text=True).strip())
    print("asyncio", asyncio.run(child()))
    with tempfile.TemporaryDirectory() as folder:
        database = sqlite3.connect(f"{folder}/test.db")
        database.executescript("pragma journal_mode = wal; create table t as select 42")
        print("sqlite3", *database.execute("select * from t").fetchone())
        os.chmod(f"{folder}/test.db", 0o751)
        copy = shutil.copy2(f"{folder}/test.db", f"{folder}/copy.db")
        print("copy", f"{os.stat(copy).st_mode & 0o777:o}")


def with_namespaces():
    # A fork server needs a named socket, which a granted path rules out before Landlock ABI 9.
    for method in ["fork", "spawn"]:
        with multiprocessing.get_context(method).Pool(3) as pool:
            print(method, sum(pool.map(square, range(10))), flush=True)
    print("server", asyncio.run(ping()))
    controller, terminal = os.openpty()
    os.write(terminal, b"ok")
    print("pty", os.read(controller, 2).decode())


if __name__ == "__main__":
    with_namespaces() if sys.argv[1:] else at_any_level()
