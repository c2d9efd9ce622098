"""Servers and task runners are recognised by their modules, wherever those are installed."""

import http.server
import queue
import threading
from types import SimpleNamespace

import pytest

from tfleak.agent.python import dispatchers

PACKAGES = "/home/me/falcon/.venv/lib/python3.9/site-packages"


@pytest.mark.parametrize(
    ("path", "unit"),
    [
        ("/home/me/falcon/train.py", "call"),
        ("/home/me/project/bottle.py", "call"),
        ("/home/me/celery/train.py", "call"),
        (f"{PACKAGES}/absl/app.py", "call"),
        (f"{PACKAGES}/models/falcon/layers.py", "call"),
        (f"{PACKAGES}/falcon_models/layers.py", "call"),
        (f"{PACKAGES}/falcon/app.py", "request"),
        (f"{PACKAGES}/bottle.py", "request"),
        (f"{PACKAGES}/grpc/_server.py", "request"),
        (f"{PACKAGES}/aiohttp/web_protocol.py", "request"),
        (f"{PACKAGES}/Flask-2.0.egg/flask/app.py", "request"),
        (f"{PACKAGES}/celery/app/trace.py", "task"),
        (http.server.__file__, "request"),
        (threading.__file__, "task"),
        (queue.__file__, "call"),
    ],
)
def test_a_caller_is_judged_by_its_module_and_not_by_its_folders(path, unit):
    assert dispatchers.unit_of(f"{path[-64:]}\n") == unit  # the ledger keeps only a path's end
    frame = SimpleNamespace(f_code=SimpleNamespace(co_filename=path))
    assert dispatchers.is_server_frame(frame) is (unit == "request")


@pytest.mark.parametrize(
    ("outermost_first", "is_serving"),
    [
        (["/home/me/app.py", http.server.__file__], True),
        (["/home/me/train.py", "<frozen importlib._bootstrap>", http.server.__file__], False),
        (["<frozen importlib._bootstrap>", "/home/me/app.py", http.server.__file__], True),
    ],
)
def test_a_server_that_is_only_being_imported_is_not_serving(outermost_first, is_serving):
    frame = None
    for path in outermost_first:
        frame = SimpleNamespace(f_code=SimpleNamespace(co_filename=path), f_back=frame)
    assert dispatchers.is_serving(frame) is is_serving
