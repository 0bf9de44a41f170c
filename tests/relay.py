"""A relay in front of the tests' own server, which can go silent or refuse connections."""

import secrets
import select
import socket
import threading
from contextlib import suppress

from psycopg.conninfo import make_conninfo


class Relay:
    """Listens beside the server's socket. `dsn` reaches the same database through it."""

    def __init__(self, cluster, dsn):
        self.port = 10_000 + secrets.randbelow(50_000)
        self.dsn = make_conninfo(dsn, port=self.port)
        self._path = cluster.folder / f".s.PGSQL.{self.port}"
        self._server = str(cluster.folder / f".s.PGSQL.{cluster.port}")
        self._clients, self._silent, self._stopped = [], set(), threading.Event()
        self.is_away = False
        self.on_request = lambda client, data: None
        """Is shown all that clients send, before it is passed on."""

    def __enter__(self):
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(self._path))
        self._listener.listen(200)
        self._threads = [threading.Thread(target=self._accept)]
        self._threads[0].start()
        return self

    def __exit__(self, *exception):
        self._stopped.set()
        for thread in self._threads:
            thread.join()
        self._listener.close()
        self._path.unlink()

    def clients(self):
        return [client for client in self._clients if client.fileno() >= 0]

    def silence(self, client):
        """From now on, answers to this client are dropped. What it sends still arrives."""
        self._silent.add(client)

    def go_away(self):
        """Hangs up on everyone, and on whoever connects until `is_away` is false again."""
        self.is_away = True
        for client in self.clients():
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        while not self._stopped.is_set():
            if select.select([self._listener], [], [], 0.05)[0]:
                client = self._listener.accept()[0]
                if self.is_away:
                    client.close()
                    continue
                self._clients.append(client)
                self._threads.append(threading.Thread(target=self._carry, args=[client]))
                self._threads[-1].start()

    def _carry(self, client):
        with client, socket.socket(socket.AF_UNIX) as server, suppress(OSError):
            server.connect(self._server)
            while not self._stopped.is_set():
                for source in select.select([client, server], [], [], 0.05)[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    if source is client:
                        self.on_request(client, data)
                        server.sendall(data)
                    elif client not in self._silent:
                        client.sendall(data)
