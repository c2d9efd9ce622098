"""Has the ledger search this job's heap in the shortest slices, and changes the heap between them.

It prints what it saw as JSON. The argument names the change.
"""

import gc
import json
import os
import sys
import weakref

from tfleak.agent.ledger.blocks import FROM_CYCLE, FROM_ROOT, Blocks, Slicing
from tfleak.agent.ledger.library import _load

ITEM_BYTES, ITEMS, MEMBERS = 1 << 16, 400, 300_000


class Item:
    __slots__ = ("__weakref__", "data")

    def __init__(self):
        self.data = os.urandom(ITEM_BYTES)


kept = [Item() for _ in range(ITEMS)]
long_list = [None] * MEMBERS
passing = [[(number, [])] * 10 for number in range(50_000)]
seen = {"slices": 0, "outlived": 0, "most_references": 0}


def nothing():
    pass


def churn():
    """Free objects, whole arenas of them, and make others of other types in their place."""
    del passing[-200:]
    passing[:50] = [{"new": Item} for _ in passing[:50]]
    oldest = weakref.ref(kept.pop(0))
    seen["outlived"] += oldest() is not None
    kept.append(Item())
    gc.collect(0)


def hide():
    """Replace the list that keeps the items, so that the one which the search saw is gone."""
    global kept
    kept = list(kept)


def give_way():
    seen["slices"] += 1
    seen["most_references"] = max(seen["most_references"], sys.getrefcount(long_list))
    globals()[sys.argv[1]]()


def search(roots):
    blocks = Blocks(_load())
    holder = blocks.of_object(id(kept[0].data)) & 0xFFFF
    result = blocks.search(roots, None, None, [holder], ITEM_BYTES * ITEMS, [])
    in_kept = garbage = sampled = broken = 0
    for chain in result.chains:
        sampled += chain.bytes
        for holder, held in zip(chain.objects, chain.objects[1:]):
            broken += not any(referent is held for referent in gc.get_referents(holder))
        if chain.anchor == FROM_ROOT and any(link is kept for link in chain.objects):
            in_kept += chain.bytes
        elif chain.anchor == FROM_CYCLE:
            garbage += chain.bytes
    total = ITEM_BYTES * ITEMS
    shares = {"in_kept": in_kept / total, "garbage": garbage / total, "sampled": sampled / total}
    return {**shares, "broken_links": broken}


gc.disable()
seen["usual_references"] = sys.getrefcount(long_list)
seen["references"] = len(gc.get_referents(*gc.get_objects()))
seen["at_once"] = search([globals()])
seen["in_slices"] = search(Slicing(lambda: [globals()], give_way, 0))
print(json.dumps(seen))
