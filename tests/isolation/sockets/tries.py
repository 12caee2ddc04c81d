"""Uses sockets as ordinary programs do. `tries.py NAME ARG...` runs one function, which fails on a wrong result."""

import errno
import multiprocessing
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import shared_memory


def fails(wanted, attempt, *args):
    try:
        attempt(*args)
    except OSError as error:
        assert error.errno in wanted, error
    else:
        raise AssertionError(f"{attempt} succeeded")


def udp(family=socket.AF_INET):
    return socket.socket(family, socket.SOCK_DGRAM)


def tcp_echo(host, port):
    """The server sends back what it gets."""
    address = (socket.gethostbyname(host), int(port))
    mapped = (f"::ffff:{address[0]}", int(port), 0, 0)
    for family, peer, timeout in [(socket.AF_INET, address, None), (socket.AF_INET6, mapped, 20)]:
        with socket.socket(family) as client:
            client.settimeout(timeout)
            client.connect(peer)
            assert client.getpeername() == peer
            client.sendall(b"hello")
            assert client.recv(9) == b"hello"
            fails([errno.EISCONN], client.connect, peer)


def udp_echo(host, port):
    """Each way to send and to receive, with more sockets than the limit of connections."""
    address = (socket.gethostbyname(host), int(port))
    for size in [0, 1, 60000] * 4:
        with udp() as client:
            client.bind(("", address[1]))
            client.sendto(b"x" * size, address)
            assert client.recvfrom(65000, socket.MSG_PEEK) == (b"x" * size, address)
            assert client.recvfrom(65000) == (b"x" * size, address)
    with udp() as client:
        client.settimeout(20)
        client.sendmsg([b"ab", b"cd"], [], 0, address)
        assert client.recvmsg(3) == (b"abc", [], socket.MSG_TRUNC, address)
        client.connect(address)
        assert client.getpeername() == address
        os.write(client.fileno(), b"e")
        assert client.recv(9) == b"e"
    with udp(socket.AF_INET6) as client:
        mapped = (f"::ffff:{address[0]}", int(port), 0, 0)
        client.sendto(b"f", mapped)
        assert client.recvfrom(9) == (b"f", mapped)


def udp_hosts(*ports):
    """One socket asks more hosts than the limit of connections."""
    addresses = [("127.0.0.1", int(port)) for port in ports]
    with udp() as client:
        assert socket.socket(fileno=os.dup(client.fileno())).type == socket.SOCK_DGRAM
        client.settimeout(20)
        for address in addresses:
            client.sendto(b"x", address)
            assert client.recvfrom(9) == (b"x", address)


def udp_burst(first, second):
    with udp() as client:
        client.connect(("127.0.0.1", int(first)))
        for _ in range(150):
            os.write(client.fileno(), b"x")
        client.connect(("127.0.0.1", int(second)))
        os.write(client.fileno(), b"y")


def upload(port, size):
    socket.create_connection(("127.0.0.1", int(port))).sendall(bytes(int(size)))


def cut_off(port):
    """The server answers at once and resets the connection, directly and through the proxy."""
    proxy = int(os.environ["HTTP_PROXY"].rsplit(":", 1)[1])
    for first in [int(port), proxy]:
        with socket.create_connection(("127.0.0.1", first)) as client:
            if first == proxy:
                client.sendall(f"CONNECT 127.0.0.1:{port} HTTP/1.1\r\n\r\n".encode())
                assert client.recv(999).endswith(b"\r\n\r\n")
            client.sendall(b"x")
            assert client.recv(9) == b"early"
            fails([errno.ECONNRESET], client.recv, 9)


def refused_upload(port):
    """The server sends more than any buffers hold, reads nothing, and resets the connection."""
    with socket.create_connection(("127.0.0.1", int(port))) as client:
        fails([errno.ECONNRESET, errno.EPIPE], client.sendall, bytes(64 << 20))


def closed(port):
    """Nothing listens on this port, by TCP or UDP."""
    address = ("127.0.0.1", int(port))
    for timeout in [None, 20]:
        fails([errno.ECONNREFUSED], socket.create_connection, address, timeout)
    with udp() as client:
        client.connect(address)
        for _ in range(2):
            client.send(b"x")
            fails([errno.ECONNREFUSED], client.recv, 9)


class Interrupted(Exception):
    pass


def interrupt(*_):
    raise Interrupted


def silent(port):
    """Nothing answers on this port. The program's own timeouts and signals end its waits."""
    address = ("127.0.0.1", int(port))
    for _ in range(4):
        fails([None], socket.create_connection, address, 0.05)
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.siginterrupt(signal.SIGALRM, False)
    with socket.socket() as client:
        client.setblocking(False)
        signal.setitimer(signal.ITIMER_REAL, 0.008)
        assert client.connect_ex(address) == errno.EINPROGRESS
    signal.signal(signal.SIGALRM, interrupt)
    client = udp()
    client.sendto(b"x", address)
    for wait in [lambda: socket.create_connection(address), lambda: client.recvfrom(9)]:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            wait()
        except Interrupted:
            continue
        raise AssertionError("the wait ended by itself")


def late(port, outcome):
    """The server answers only after this has printed a line."""
    with socket.socket() as client:
        client.setblocking(False)
        assert client.connect_ex(("127.0.0.1", int(port))) == errno.EINPROGRESS
        assert not select.select([], [client], [], 0.1)[1]
        print("waiting", flush=True)
        assert select.select([], [client], [], 60)[1]
        assert client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == int(outcome)
        if outcome == "0":
            client.setblocking(True)
            assert client.getpeername() == ("127.0.0.1", int(port))
            assert client.recv(9) == b"hello"


def gives_up_its_port(port):
    """No other socket can take the port that init is going to connect to."""
    client = socket.socket()
    client.setblocking(False)
    assert client.connect_ex(("127.0.0.1", int(port))) == errno.EINPROGRESS
    client.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    client.shutdown(socket.SHUT_RDWR)
    print(client.getsockname()[1], flush=True)
    sys.stdin.read()


def among_themselves():
    """Named and abstract Unix sockets, with a descriptor passed, and UDP on loopback."""
    os.chdir(tempfile.mkdtemp())
    for name in [os.path.abspath("a"), "b", "\0c", f"/tmp/d{os.getpid()}"]:
        with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
            server.bind(name)
            assert server.getsockname() in (name, name.encode())
            fails([errno.EADDRINUSE], socket.socket(socket.AF_UNIX).bind, name)
            server.listen()
            client.connect(name)
            socket.send_fds(client, [b"x"], [1])
            assert len(socket.recv_fds(server.accept()[0], 1, 1)[1]) == 1
        fails([errno.ECONNREFUSED], socket.socket(socket.AF_UNIX).connect, name)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("\0c")
        server.listen(0)
        # The second waits until the first is accepted.
        clients = [socket.socket(socket.AF_UNIX) for _ in range(2)]
        clients[0].connect("\0c")
        threading.Timer(0.05, server.accept).start()
        clients[1].connect("\0c")
    with udp() as server, udp() as client:
        server.bind(("127.0.0.1", 0))
        client.sendto(b"x", server.getsockname())
        server.sendto(b"y", server.recvfrom(9)[1])
        assert client.recvfrom(9) == (b"y", server.getsockname())


def many():
    """More sockets, one after another, than init could keep."""
    for _ in range(1000):
        udp().close()


def pools():
    for method in ["fork", "forkserver"]:
        with multiprocessing.get_context(method).Pool(2) as pool:
            assert pool.map(abs, [-1, -2]) == [1, 2]
    with multiprocessing.Manager() as manager:
        assert manager.list([1])[0] == 1
    memory = shared_memory.SharedMemory(create=True, size=1)
    if os.fork() == 0:
        again = shared_memory.SharedMemory(memory.name)
        again.buf[0] = 7
        os._exit(0)
    os.wait()
    assert memory.buf[0] == 7
    memory.unlink()
    fails([errno.ENOENT], shared_memory.SharedMemory, memory.name)


def semaphore_in_a_thread():
    with ThreadPoolExecutor() as pool:
        assert pool.submit(multiprocessing.Lock).result().acquire()


def large_stack():
    """With an unlimited stack, the next program's threads have their stacks elsewhere."""
    _, most = resource.getrlimit(resource.RLIMIT_STACK)
    resource.setrlimit(resource.RLIMIT_STACK, (most, most))
    subprocess.run([sys.executable, __file__, "semaphore_in_a_thread"], check=True)


def own_proc():
    child = subprocess.run(
        ["cat", "/proc/self/comm", f"/proc/{os.getpid()}/comm"], check=True, capture_output=True
    )
    assert child.stdout.split() == [b"cat", b"python3"]
    proc = os.open("/proc", os.O_RDONLY)
    assert os.read(os.open("self/comm", os.O_RDONLY, dir_fd=proc), 99) == b"python3\n"
    assert os.listdir("/proc/self/task") == [str(os.getpid())]


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
