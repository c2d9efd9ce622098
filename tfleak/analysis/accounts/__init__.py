"""Assigns each byte of the job's memory to one account, and classifies how each account changes.

A holder is what bytes are attributed to, such as a line, a stage or the allocator. An `Account` is
one holder's bytes at each sample, and its `Shape` says how they changed: level, growing, a sawtooth
and so on. It has nothing to do with a tensor's shape. A `Breakdown` is all the accounts of one
memory space. Nothing here knows a cause.

    account         `Account`, and the kinds of `Holder`
    breakdown       `build_breakdowns`, the way in, which makes the accounts add up to the total
    holders         the accounts of stages, lines and library pools
    residency       which accounts have the memory that is allocated but not resident
    shapes          `classify`, which gives a series its `Shape`
    sensitivity     the smallest leak that would have shown in the accounts
    live_datasets   datasets and iterators whose instances accumulate
"""
