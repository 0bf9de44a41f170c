"""A relay in front of the primary, which can stop passing bytes."""

import socket
import threading
from contextlib import suppress
from pathlib import Path

from psycopg.conninfo import make_conninfo

from stress.servers import Pair


class Relay:
    """What is sent during a silence arrives after it, even if its sender has given up by then."""

    def __init__(self, servers: Pair, folder: Path) -> None:
        self._servers, self._is_passing = servers, threading.Event()
        self.dsn = make_conninfo(servers.primary.dsn(), host=str(folder))
        self._listener = listen_at(folder / servers.primary.socket.name)
        self.resume()
        threading.Thread(target=self._accept, daemon=True).start()

    def silence(self) -> None:
        """Stops every connection, old or new, in both directions. None is closed."""
        self._is_passing.clear()

    def resume(self) -> None:
        """Ends the silence."""
        self._is_passing.set()

    def close(self) -> None:
        """Takes no more connections."""
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._carry, args=[client], daemon=True).start()

    def _carry(self, client: socket.socket) -> None:
        with client, socket.socket(socket.AF_UNIX) as server, suppress(OSError):
            server.connect(str(self._servers.primary.socket))
            answers = threading.Thread(target=self._pass_on, args=[server, client], daemon=True)
            answers.start()
            self._pass_on(client, server)
            answers.join()

    def _pass_on(self, source: socket.socket, target: socket.socket) -> None:
        with suppress(OSError):
            while (data := source.recv(1 << 16)) and self._is_passing.wait():
                target.sendall(data)
        self._is_passing.wait()
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


def listen_at(path: Path) -> socket.socket:
    """A listening Unix socket."""
    return socket.create_server(str(path), family=socket.AF_UNIX)
