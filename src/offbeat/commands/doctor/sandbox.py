"""This module tries the sandbox on a file and a loopback port that it has made for the purpose."""

import contextlib
import socket
import tempfile

from offbeat.config.rewards import SANDBOX_GIB
from offbeat.errors import InputError
from offbeat.sandbox.client import Sandbox


def confines() -> tuple[bool, str]:
    """A machine with no sandbox is no failure, since most runs need none. One whose sandbox leaks is."""
    try:
        sandbox = Sandbox("Running code or SQL", 5, SANDBOX_GIB)
    except InputError as error:
        return True, f"skipped. {error}"
    with (
        contextlib.closing(sandbox),
        tempfile.NamedTemporaryFile() as file,
        socket.create_server(("127.0.0.1", 0)) as server,
    ):
        attempts = {
            "read a file": f"open({file.name!r})",
            "open a connection": f"import socket; socket.socket().connect({server.getsockname()})",
            "start a process": "import os; os.fork()",
        }
        for what, code in attempts.items():
            if "PermissionError" not in sandbox.run({"kind": "script", "code": code}).stderr:
                return False, f"code in it was not refused when it tried to {what}"
    return True, "code in it cannot read your files, open a connection or start a process"
