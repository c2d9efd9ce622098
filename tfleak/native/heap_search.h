/* Searches Python's whole heap for the chains of references that keep objects alive. The caller
 * holds the GIL and has turned the collector off. The search runs none of the job's code, and keeps
 * no object that it does not return.
 *
 * A search in slices lets the job run between them. It then has only the addresses of objects, and
 * checks that each is still alive before it reads it: see object_liveness.h. */
#ifndef TFLEAK_HEAP_SEARCH_H
#define TFLEAK_HEAP_SEARCH_H

#include "holders.h"

enum anchor {
    FROM_ROOT,   /* the chain starts at one of the caller's roots */
    FROM_NATIVE, /* at an object that something other than a Python object refers to */
    FROM_CYCLE,  /* at garbage: nothing that is alive refers to it */
    FROM_GONE,   /* after a link that broke between two slices. The chain may be empty */
};

/* A chain's objects are the next `length` in the request's `found`, last first. `Chain` in
 * ledger/blocks.py mirrors this. */
struct chain {
    int64_t length, anchor;
    int64_t holder, bytes; /* what the chain stands for; no holder for a tensor */
    int64_t tensors;
    int64_t is_native; /* the bytes are in native blocks that the last object points to */
};

/* The fields before `wanted` are Python objects. `SearchRequest` in ledger/blocks.py mirrors
 * this. */
struct search_request {
    void *get_objects, *array_type, *tensor_type;
    /* Give either a list of `roots`, or for a search in slices two functions. `get_roots` returns
     * such a list, and `give_way` lets the job run. An exception in either ends the search. */
    void *roots, *get_roots, *give_way;
    void *python_class;    /* any class that a `class` statement made */
    void *found;           /* an empty list, for the chains' objects */
    const uint8_t *wanted; /* by holder */
    const void **sought;   /* addresses of objects, each of which gets a chain with no bytes */
    int64_t sought_count;
    int64_t bytes_per_chain;
    int64_t room;
    int64_t slice_nanoseconds; /* of CPU time */
    int64_t is_complete; /* a result: the scan of native memory ran, and had no gaps */
};

/* Samples the wanted holders' memory by bytes, and all tensors by number. Memory that is in no
 * Python object is looked for behind the pointers of extension objects: see pointer_scan.h. Returns
 * how many chains it wrote, or -1 if it had no room or cannot work in slices here. */
EXPORT int tfleak_search_heap(struct search_request *request, struct chain *chains);

/* Does what tfleak_block_at does, for the block that a Python object itself is in. */
EXPORT uint64_t tfleak_block_of(const void *object);

#endif
