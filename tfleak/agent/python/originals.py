"""The thread and sleep functions as they were before gevent or eventlet replaced them."""

from __future__ import annotations

import _thread
import sys
import time
from types import ModuleType
from typing import Any, Callable


def _original(module: ModuleType, name: str) -> Any:
    """Return a module's own function, even if the agent has started after it was patched."""
    by_gevent = getattr(sys.modules.get("gevent.monkey"), "saved", {}).get(module.__name__, {})
    by_eventlet = sys.modules.get(f"__original_module_{module.__name__}")
    return by_gevent.get(name) or getattr(by_eventlet or module, name)


allocate_lock: Callable[[], Any] = _original(_thread, "allocate_lock")
get_ident: Callable[[], int] = _original(_thread, "get_ident")
start_new_thread = _original(_thread, "start_new_thread")
sleep = _original(time, "sleep")
