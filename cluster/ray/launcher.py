"""What an embedded raylet runs to start a process: it asks the fork server for one, or else starts it as Ray would.

This file is run by its path, and imports little, since every process of Ray's waits for it.
"""

import json
import os
import socket
import struct
import sys
from contextlib import suppress

VARIABLE = "VITRAIL_FORK_SOCKET"
PATIENCE_SECONDS = 30  # for the server's imports. The raylet gives a process 60 s to register


def is_same_user(connection: socket.socket) -> bool:
    """Return whether the process at the other end is this user's.

    An abstract socket has no permissions, and a request holds the environment with its secrets.
    """
    _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())


def ask(name: str, arguments: list[str]) -> bool:
    """Ask the fork server `name` for a process, and return whether a fork has taken over.

    The fork goes on only at our last word, so a late one cannot double the process.
    """
    with suppress(OSError), socket.socket(socket.AF_UNIX) as server:
        server.settimeout(PATIENCE_SECONDS)
        server.connect(f"\0{name}")
        if is_same_user(server):
            request = {"arguments": arguments, "environment": dict(os.environ), "folder": os.getcwd()}
            server.sendall(f"{json.dumps(request)}\n".encode())
            if server.recv(1):
                server.sendall(b"\n")
                return True
    return False


if __name__ == "__main__" and not ask(os.environ[VARIABLE], sys.argv[1:]):
    worker = next(argument for argument in sys.argv if argument.endswith("default_worker.py"))
    os.execv(sys.executable, [sys.executable, os.path.join(os.path.dirname(worker), "setup_worker.py"), *sys.argv[1:]])
