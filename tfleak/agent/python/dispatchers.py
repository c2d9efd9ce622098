"""Recognises the libraries that call the user's functions: servers, task runners and queues."""

from __future__ import annotations

import functools
import os
import re
from types import FrameType

from tfleak.agent.ledger.handlers import Handlers
from tfleak.agent.ledger.library import STANDARD_LIBRARY
from tfleak.agent.python import frames
from tfleak.recording.events.kinds import HandlerUnit

# Each of these matches a module's name, and also the names of the modules inside it.
_SERVERS = re.compile(
    r"(http\.server|socketserver|xmlrpc\.server|bottle|grpc\.(aio\.)?_server|gevent\.pywsgi"
    r"|wsgiref|flask|werkzeug|django\.core|falcon|starlette|fastapi|anyio|quart|sanic|litestar"
    r"|gunicorn|uvicorn|hypercorn|daphne|granian|waitress|cheroot|(aiohttp|tornado)\.web\w*)\b"
)
# Tuners that call the user's function once in each trial. sampling/searches.py has two more.
_TUNERS = re.compile(r"(hyperopt|skopt|bayes_opt|ray\.tune)\b")
_WORKERS = re.compile(
    r"(threading|sched|multiprocessing\.pool"
    r"|asyncio|uvloop|concurrent\.futures|celery|gevent|eventlet|trio|twisted)\b"
)
_QUEUES = re.compile(
    r"((gevent\.|eventlet\.(green\.)?)?(queue|selectors|socket)|zmq\.sugar\.socket"
    r"|multiprocessing\.queues|concurrent\.futures\.thread|asyncio\.runners)\b"
)
# The ledger keeps only the end of a caller's path, so the standard library is known by the last
# part of its folder, such as "python3.12".
_STANDARD_FOLDER = re.escape(os.path.basename(os.path.dirname(STANDARD_LIBRARY)))
_LIBRARY_FILE = re.compile(
    rf"(?:.*/)?(?:site-packages|dist-packages|{_STANDARD_FOLDER})/(?:[^/]+\.egg/)?(.+)\.py"
)


@functools.lru_cache(maxsize=4096)
def _library_module(path: str) -> str:
    """Return the dotted name of an installed or standard module, or "" for any other file."""
    found = _LIBRARY_FILE.fullmatch(path)
    return found[1].replace("/", ".") if found else ""


def unit_of(callers: str) -> HandlerUnit:
    """Return what a report calls one call of a handler, given the paths of its callers' files.

    This affects only the word. Calls are counted alike, whatever library makes them.
    """
    modules = [_library_module(path) for path in callers.split("\n")]
    if any(map(_SERVERS.match, modules)):
        return "request"
    if any(map(_TUNERS.match, modules)):
        return "trial"
    if any(map(_WORKERS.match, modules)):
        return "task"
    return "call"


def has_requests(handlers: Handlers) -> bool:
    """Return whether a server has called any of the user's functions."""
    return any(unit_of(handlers.callers_of(number)) == "request" for number in handlers.read())


def is_server_frame(frame: FrameType) -> bool:
    return bool(_SERVERS.match(_library_module(frame.f_code.co_filename)))


def is_serving(innermost: FrameType | None) -> bool:
    """Return whether a server's code is running on a stack, and is not just being imported."""
    has_server = False
    for frame in frames.outward(innermost):
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            has_server = False
        elif has_server and frames.owner(frame) == frames.USER:
            return True
        else:
            has_server = has_server or is_server_frame(frame)
    return has_server


def awaits_work(innermost: FrameType) -> bool:
    """Return whether a server or a queue is running inside the user's innermost function."""
    users_frame = frames.nearest_users(innermost)
    for frame in frames.outward(innermost):
        if frame is users_frame:
            break
        if is_server_frame(frame) or _QUEUES.match(_library_module(frame.f_code.co_filename)):
            return True
    return False
