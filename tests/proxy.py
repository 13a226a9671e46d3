"""A slow and unreliable network in front of a local HTTP server."""

import collections
import contextlib
import fcntl
import os
import random
import re
import select
import socket
import socketserver
import threading
import time
from urllib.parse import urlsplit

FAULTS = ("refused", "dropped", "cut")  # a 503; a connection closed before any answer; one closed in mid-answer
HEAD_BYTES = 2**16  # of an answer, which are looked at
_ERRORS = {
    500: ("InternalError", "We encountered an internal error. Please try again."),
    503: ("SlowDown", "Please reduce your request rate."),
    400: ("ExpiredToken", "The provided token has expired."),
}


@contextlib.contextmanager
def proxy(upstream, *, delay=0.0, failures=0.0, seed=0, host="127.0.0.1"):
    """Relay to the server at the URL `upstream`, adding `delay` seconds to each request and failing a share of them.

    Yields a `Proxy`: clients use its `url`, and `counts` has "requests", "bytes" and each of FAULTS. `delay` and
    `failures` may be changed while it runs. A request that is cut has reached the server, so a write may succeed and
    seem to fail.

    For an outage, set `error` to 500 or 503 (S3's InternalError and SlowDown), which then answers every request, or
    `frozen` to True, which stops every byte in both directions as SIGSTOP would. None and False end them.
    """
    with Proxy(host, upstream, delay, failures, seed) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.closed = True
            server.shutdown()


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, host, upstream, delay, failures, seed):
        super().__init__((host, 0), _Connection)
        self.url = f"http://{host}:{self.server_address[1]}"
        self.upstream = urlsplit(upstream).hostname, urlsplit(upstream).port
        self.delay, self.failures, self.closed = delay, failures, False
        self.error, self.frozen = None, False
        self.counts = collections.Counter()
        self._random, self._lock = random.Random(seed), threading.Lock()

    def count_bytes(self, size):
        with self._lock:
            self.counts["bytes"] += size

    def next_fault(self):
        with self._lock:
            fault = self._random.choice(FAULTS) if self._random.random() < self.failures else None
            fault = "refused" if self.error else fault
            self.counts.update(["requests", fault] if fault else ["requests"])
        return fault


class _Connection(socketserver.BaseRequestHandler):
    """Bytes pass unchanged, so signatures hold. Whatever the client sends after an answer is a new request."""

    def handle(self):
        with contextlib.suppress(OSError), socket.create_connection(self.server.upstream) as server, _pipe() as pipe:
            self.pipe = pipe
            for end in (self.request, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.relay(self.request, server)

    def relay(self, client, server):
        buffer = memoryview(bytearray(2**20))
        answered, fault = True, None
        ends, waiting = {end.fileno(): end for end in (client, server)}, select.poll()  # `select` stops at 1,024 files
        for end in ends:
            waiting.register(end, select.POLLIN)
        while not self.server.closed:
            for source in (ends[end] for end, _ in waiting.poll(500)):
                while self.server.frozen and not self.server.closed:
                    time.sleep(0.05)
                if source is server and answered and self.pipe:  # the rest of an answer, which needs no look
                    if not (size := _splice(server, self.pipe, client)):
                        return
                    self.server.count_bytes(size)
                    continue
                data = buffer[: source.recv_into(buffer, len(buffer) if source is client else HEAD_BYTES)]
                if not data:
                    return
                if source is client:
                    if answered:
                        answered, fault = False, self.server.next_fault()
                        time.sleep(self.server.delay)
                        if fault == "refused":
                            _refuse(client, self.server.error or 503, with_body=data[:4] != b"HEAD")
                        if fault in ("refused", "dropped"):
                            return
                    server.sendall(data)
                elif data[:12] == b"HTTP/1.1 100":  # "go on": the request is not over
                    client.sendall(data)
                elif fault == "cut":
                    client.sendall(_first_half(bytes(data)))
                    return
                else:
                    answered = True
                    self.server.count_bytes(len(data))
                    client.sendall(data)


@contextlib.contextmanager
def _pipe():
    """Linux passes bytes from socket to socket through a pipe without copying them. Elsewhere this gives None."""
    if not hasattr(os, "splice"):
        yield None
        return
    ends = os.pipe()
    try:
        with contextlib.suppress(PermissionError):  # a user's large pipes are rationed
            fcntl.fcntl(ends[0], fcntl.F_SETPIPE_SZ, 2**19)
        yield ends
    finally:
        for end in ends:
            os.close(end)


def _splice(source, pipe, sink):
    """Pass on what has come, and return its size."""
    left = size = os.splice(source.fileno(), pipe[1], 2**22)
    while left:
        left -= os.splice(pipe[0], sink.fileno(), left)
    return size


def _refuse(client, status, with_body):
    body = "<Error><Code>{}</Code><Message>{}</Message></Error>".format(*_ERRORS[status])
    head = f"HTTP/1.1 {status} {_ERRORS[status][0]}\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    client.sendall((head + body * with_body).encode())
    client.settimeout(1)
    while client.recv(2**16):  # to close with bytes unread would reset the connection, and the answer could be lost
        pass


def _first_half(answer):
    """An answer's headers and at most half of its body; with no body, half of its headers."""
    head, gap, body = answer.partition(b"\r\n\r\n")
    length = re.search(rb"(?i)content-length: *(\d+)", head)
    if not (length and body):
        return head[: len(head) // 2]
    return head + gap + body[: int(length[1]) // 2]
