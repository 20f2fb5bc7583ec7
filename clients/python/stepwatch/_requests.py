"""Counts the outcomes of each thread's HTTP requests.

From outside, a series of small requests that succeed looks just like one request that is refused and retried for ever.
"""

from __future__ import annotations

import _thread
import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import _page
from ._errors import hide_frame, ignore_errors
from ._table import Table, cell

MAX_THREADS = 32
MAX_FAILURE_SIZE = 300
FIRST_ERROR_STATUS = 400
# These exceptions say nothing about a request. urllib3 1 provokes a TypeError in each request, to detect Python 2.
NOT_FAILURES = (KeyboardInterrupt, SystemExit, GeneratorExit, TypeError)

# An AddressOf gets the arguments of a watched method, and returns the server's host and port.
AddressOf = Callable[..., tuple[str, int]]

# Each row has a thread's kernel id, its numbers of successes and of failures, and the failure of its last request.
table = Table(_page.REQUESTS_OFFSET, _page.FAILURES_OFFSET, MAX_THREADS)

# These are the ids of the connections that are inside a watched method. Such methods call each other, and only the
# outermost call counts.
busy_connections: set[int] = set()
os.register_at_fork(after_in_child=busy_connections.clear)


def count(failure: str) -> None:
    """Count a request of the current thread. An empty failure means that the request has succeeded."""
    thread_id = _thread.get_native_id()
    row = table.get(thread_id)
    succeeded, failed = (0, 0) if row is None else (int(row[1]), int(row[2]))
    if failure:
        failed += 1
    else:
        succeeded += 1
    table.set(thread_id, thread_id, succeeded, failed, cell(failure, MAX_FAILURE_SIZE))


def format_address(host: str, port: int) -> str:
    host = host.rpartition("@")[2]  # http.client takes a user and a password for a part of the host.
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def count_reply(status: int, host: str, port: int) -> None:
    count("" if status < FIRST_ERROR_STATUS else f"HTTP {status} from {format_address(host, port)}")


def count_exception(error: BaseException, host: str, port: int) -> None:
    """Count a request that has raised an exception. The exception's message is left out, since it may hold the URL."""
    if isinstance(error, NOT_FAILURES):
        return
    count(f"{type(error).__name__} from {format_address(host, port)}")


def watch_connection_method(owner: type, name: str, *, returns_reply: bool = False) -> None:
    """Count the exceptions of a method of http.client's connections, and the replies if the method returns those."""
    original = owner.__dict__[name]

    @functools.wraps(original)
    def wrapper(self: Any, *args: object, **kwargs: object) -> object:
        is_outermost = id(self) not in busy_connections
        try:
            busy_connections.add(id(self))
            result = original(self, *args, **kwargs)
        except BaseException as error:
            if is_outermost:
                with ignore_errors:
                    count_exception(error, *connection_address(self))
            hide_frame(error)
            raise
        finally:
            if is_outermost:
                busy_connections.discard(id(self))
        if returns_reply:
            with ignore_errors:
                count_reply(result.status, *connection_address(self))
        return result

    setattr(owner, name, wrapper)


def watch_request_method(owner: type, name: str, address_of: AddressOf) -> None:
    """Count the outcomes of a method that makes a whole request."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: object, **kwargs: object) -> object:
        try:
            reply = original(*args, **kwargs)
        except BaseException as error:
            with ignore_errors:
                count_exception(error, *address_of(*args, **kwargs))
            hide_frame(error)
            raise
        with ignore_errors:
            count_reply(reply.status, *address_of(*args, **kwargs))
        return reply

    setattr(owner, name, wrapper)


def watch_request_coroutine(owner: type, name: str, address_of: AddressOf, *, returns_reply: bool = True) -> None:
    """Count a coroutine's exceptions, and its replies if it returns any. A timeout shows as a cancellation."""
    original = getattr(owner, name)

    @functools.wraps(original)
    async def wrapper(*args: object, **kwargs: object) -> object:
        try:
            reply = await original(*args, **kwargs)
        except BaseException as error:
            with ignore_errors:
                count_exception(error, *address_of(*args, **kwargs))
            hide_frame(error)
            raise
        if returns_reply:
            with ignore_errors:
                count_reply(reply.status, *address_of(*args, **kwargs))
        return reply

    setattr(owner, name, wrapper)


def connection_address(connection: Any) -> tuple[str, int]:
    if connection._tunnel_host:
        return connection._tunnel_host, connection._tunnel_port
    return connection.host, connection.port


def httpcore_address(_pool: object, request: Any) -> tuple[str, int]:
    origin = request.url.origin
    return origin.host.decode(errors="replace"), origin.port


def aiohttp_reply_address(reply: Any, *_args: object, **_options: object) -> tuple[str, int]:
    return reply.url.host, reply.url.port


def aiohttp_request_address(_connector: object, request: Any, *_args: object, **_options: object) -> tuple[str, int]:
    return request.url.host, request.url.port


def watch_http_client(client: ModuleType) -> None:
    """Watch the module on which urllib, urllib3, requests and boto3 are built."""
    watch_connection_method(client.HTTPConnection, "getresponse", returns_reply=True)
    watch_connection_method(client.HTTPConnection, "send")
    watch_connection_method(client.HTTPConnection, "connect")
    watch_connection_method(client.HTTPSConnection, "connect")


def watch_urllib3(connection: ModuleType) -> None:
    """Watch the methods with which urllib3 connects, since those do not call the methods of http.client."""
    watch_connection_method(connection.HTTPConnection, "connect")
    watch_connection_method(connection.HTTPSConnection, "connect")


def watch_httpcore(httpcore: ModuleType) -> None:
    """Watch the package on which httpx is built."""
    watch_request_method(httpcore.ConnectionPool, "handle_request", httpcore_address)
    watch_request_coroutine(httpcore.AsyncConnectionPool, "handle_async_request", httpcore_address)


def watch_aiohttp(client: ModuleType) -> None:
    """Watch two inner methods. If the session's own method were wrapped, its warnings would name the hook's line."""
    watch_request_coroutine(client.BaseConnector, "connect", aiohttp_request_address, returns_reply=False)
    watch_request_coroutine(client.ClientResponse, "start", aiohttp_reply_address)
