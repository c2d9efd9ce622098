"""One cause a file. Each has `find(process)`, and marks what it explains for those after it."""

from tfleak.analysis.causes import (
    allocator,
    bounded_container,
    cache,
    endless_cache,
    graph_pipelines,
    growing_line,
    growing_stage,
    kept_pipelines,
    other_buffers,
    other_processes,
    prefetch,
    shuffle,
    tensor_slices,
    unexplained,
)

IN_ORDER = (
    graph_pipelines.find,
    kept_pipelines.find,
    endless_cache.find,
    growing_stage.find,
    shuffle.find,
    prefetch.find,
    cache.find,
    tensor_slices.find,
    other_buffers.find,
    bounded_container.find,
    growing_line.find,
    unexplained.find,
    other_processes.find,
    allocator.find,
)
