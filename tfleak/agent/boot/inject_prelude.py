# The first code of `tfleak attach --inject`. It turns the garbage collector off, so that compiling
# inject.py cannot start a collection on this thread. From Python 3.10, the thread has done so even
# before this is compiled. Before that it cannot, which is why this is short.
import _imp
import sys

gc = sys.modules.get("gc")
if gc is None:
    gc = _imp.create_builtin(sys.modules["_frozen_importlib"].ModuleSpec("gc", None))
    sys.modules.pop("gc", None)  # before 3.9 it adds itself
collector_was_on = gc.isenabled() or globals()["turned_off"]
count = gc.get_count()[0]
gc.disable()
