"""What an embedded Ray runs to start a worker process: asks the fork server for one, and waits for its end.

Run as a script. It imports as little as it can, since every worker's start waits for it.
"""

import json
import os
import socket
import sys

ADDRESS_VARIABLE = "LOCKSTEP_FORK_SERVER"

if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(os.environ[ADDRESS_VARIABLE])
        socket.send_fds(server, [b"w"], [1, 2])
        server.sendall(json.dumps({"argv": sys.argv[1:], "environ": dict(os.environ)}).encode() + b"\n")
        server.recv(1)
