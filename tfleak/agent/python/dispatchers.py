"""Recognises the libraries that call the user's functions: servers, task runners and queues."""

from __future__ import annotations

import re
from types import FrameType

from tfleak.agent.ledger.handlers import Handlers
from tfleak.agent.python import frames
from tfleak.recording.events.kinds import HandlerUnit

_SERVERS = re.compile(
    r"/(http/server|socketserver|xmlrpc/server|bottle|grpc/(aio/)?_server|gevent/pywsgi)\.py"
    r"|/(wsgiref|flask|werkzeug|django/core|falcon|starlette|fastapi|anyio|quart|sanic|litestar"
    r"|gunicorn|uvicorn|hypercorn|daphne|granian|waitress|cheroot)/|/(aiohttp|tornado)/web"
)
_WORKERS = re.compile(
    r"/(threading|sched|multiprocessing/pool)\.py"
    r"|/(asyncio|uvloop|concurrent/futures|celery|gevent|eventlet|trio|twisted)/"
)
_QUEUES = re.compile(
    r"/(queue|multiprocessing/queues|futures/thread|asyncio/runners|selectors|socket)\.py"
)


def unit_of(callers: str) -> HandlerUnit:
    """Return what a report calls one call of a handler, given the paths of its callers' files.

    This affects only the word. Calls are counted alike, whatever library makes them.
    """
    if _SERVERS.search(callers):
        return "request"
    if _WORKERS.search(callers):
        return "task"
    return "call"


def has_requests(handlers: Handlers) -> bool:
    """Return whether a server has called any of the user's functions."""
    return any(unit_of(handlers.callers_of(number)) == "request" for number in handlers.read())


def is_server(frame: FrameType) -> bool:
    return bool(_SERVERS.search(frame.f_code.co_filename))


def awaits_work(innermost: FrameType) -> bool:
    """Return whether a server or a queue is running inside the user's innermost function."""
    users_frame = frames.nearest_users(innermost)
    for frame in frames.outward(innermost):
        if frame is users_frame:
            break
        if is_server(frame) or _QUEUES.search(frame.f_code.co_filename):
            return True
    return False
