"""Answers an orchestrator's HTTP probes, from the event loop that does the supervising."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlsplit

from pgweir.errors import InvalidArgument

_REQUEST_SECONDS = 5


async def serve_probes(address: str, is_ready: Callable[[], bool]) -> asyncio.Server:
    """Listens on HOST:PORT. `/ready` gives 503 unless `is_ready()`, and any other path 200."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError, asyncio.LimitOverrunError):
            async with asyncio.timeout(_REQUEST_SECONDS):
                request = await reader.readuntil(b"\r\n\r\n")
            fails = request.split()[1:2] == [b"/ready"] and not is_ready()
            status = "503 Service Unavailable" if fails else "200 OK"
            writer.write(f"HTTP/1.0 {status}\r\nContent-Length: 0\r\n\r\n".encode())
        writer.close()

    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError("expected HOST:PORT, such as 0.0.0.0:8080")
        return await asyncio.start_server(answer, parts.hostname, parts.port)
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"cannot answer probes on {address!r}: {error}") from error
