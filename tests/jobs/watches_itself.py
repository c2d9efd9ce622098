"""Spends its time iterating over `sys.modules`, and fails if an injected agent disturbs it.

It expects an `ast.py`, a `token.py` and a `json.py` of its own in its folder.
"""

import _thread
import gc
import select
import sys
import time
import token

MAIN_THREAD = _thread.get_ident()
collecting_threads = set()
gc.callbacks.append(lambda *_: collecting_threads.add(_thread.get_ident()))
gc.collect()
modules, kept = dict(sys.modules), []
print("working", flush=True)
while not select.select([sys.stdin], [], [], 0)[0]:
    for name in sys.modules:
        if name == "os":
            kept.append(b"x" * 100_000)
            time.sleep(0.02)
assert sys.modules == modules
assert collecting_threads == {MAIN_THREAD} and gc.isenabled()
assert token.MINE and __import__("ast").MINE and __import__("json").MINE
print("finished")
