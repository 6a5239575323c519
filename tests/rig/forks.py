"""Runs functions in forks of one of the peers' Pythons, so that torch is imported only once.

Run as a program, this file is that Python. Each connection brings one call, and gets one fork.
"""

import contextlib
import inspect
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import traceback
from multiprocessing.connection import Connection


class Forks:
    """`forks(function, *args)` returns what the function returns there. Use it in `with`.

    Only the function's source is sent, so it must import what it needs. `preamble` is code that
    runs once, before any fork: the functions see the names that it defines.
    """

    def __init__(self, preamble: str, env=None):
        from tests.rig.peers import PEERS_PYTHON, peers_environment

        self._folder = tempfile.TemporaryDirectory()
        self._address = f"{self._folder.name}/socket"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self._address)
            listener.listen()
            self._process = subprocess.Popen(
                [PEERS_PYTHON, __file__, str(listener.fileno()), textwrap.dedent(preamble)],
                env=peers_environment({"OMP_NUM_THREADS": "1", **(env or {})}),
                stdin=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )

    def __call__(self, function, *args, **options):
        return self.start(function, *args, **options).result()

    def start(self, function, *args, **options) -> "Call":
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(self._address)
            connection = Connection(client.detach())
        # Empty lines come first, so that a traceback has the line numbers of the test's file.
        lines, first = inspect.getsourcelines(function)
        source = "\n" * (first - 1) + textwrap.dedent("".join(lines))
        connection.send((source, inspect.getfile(function), function.__name__, args, options))
        return Call(connection)

    def __enter__(self) -> "Forks":
        return self

    def __exit__(self, *_) -> None:
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._folder.cleanup()


class Call:
    def __init__(self, connection: Connection):
        self._connection = connection

    def result(self):
        """Raises EOFError if the fork was killed, and AssertionError if the function raised."""
        with self._connection:
            failure, value = self._connection.recv()
        assert not failure, failure
        return value


def _serve(listener: socket.socket, preamble: str) -> None:
    names = {"__name__": "__main__"}
    exec(preamble, names)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        with Connection(listener.accept()[0].detach()) as connection:
            if os.fork():
                continue
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            try:
                source, file, name, args, options = connection.recv()
                exec(compile(source, file, "exec"), names)
                reply = pickle.dumps((None, names[name](*args, **options)))
            except BaseException:
                reply = pickle.dumps((traceback.format_exc(), None))
            with contextlib.suppress(OSError):
                connection.send_bytes(reply)
            os._exit(0)


if __name__ == "__main__":
    del sys.path[0]  # This folder has modules whose names would hide those of libraries.
    _serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2])
