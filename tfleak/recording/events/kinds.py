"""The values that the events' string fields can have.

mypy sees each of these as a Literal, so it rejects a misspelt value in the code that writes an
event and in the code that tests one. At run time each is `str`: Python 3.7 has no Literal, and the
reader must accept a value that a later release has added.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from typing import Literal

    StreamRole = Literal["supervisor", "agent", "verify", "fix", "forecast", "symbols"]

    PatchVerdict = Literal["safe", "unsafe", "dropped", "not tried", "no patch"]

    ActivityKind = Literal[
        "trace", "graph-op", "session", "partial-run", "model", "saved-model", "fit", "evaluate",
        "predict", "compile", "gradient", "py_function", "table", "enqueue", "insert", "process",
        "out-of-memory", "clear_session",
    ]  # fmt: skip

    # What differed between two traces of a function.
    ArgumentKind = Literal["number", "string", "shape", "dtype", "length", "object"]

    KerasRunKind = Literal["fit", "evaluate", "predict"]
    # "epoch" is the loop over the steps of one epoch.
    LoopKind = Literal["loop", KerasRunKind, "epoch"]
    WorkKind = Literal["loop", KerasRunKind, "validation", "checkpoint", "callback", "call"]

    # What one call of a Handler is, judged by the library that calls it.
    HandlerUnit = Literal["request", "task", "trial", "call"]

    # A recording has only the first two. analysis/model/ makes phases of the others.
    PhaseKind = Literal["loop", KerasRunKind, HandlerUnit, "background", "uncounted", "search"]

    # Where a Reference's expression starts. "default" is a parameter's default value, and "native"
    # means that only native code refers to the object.
    ReferenceScope = Literal[
        "global", "local", "closure", "default", "self", "library", "native", "garbage"
    ]

    # What the source does with a keeper: never reads it, concatenates its items, reassigns it with
    # a value that owes nothing to the last one, or uses it as a cache by index or name.
    KeeperUse = Literal["unread", "joined", "afresh", "cache"]

    # What a source dataset was given. "fed" is a placeholder of TensorFlow 1.
    DataOrigin = Literal["array", "list", "tensor", "variable", "fed"]

    # How an adopted dataset got its line: it was remembered, or inferred from the source.
    AdoptionKind = Literal["known", "sought"]

    # "trimmed" is one that the job's code cuts back. "slots" is a list or array being filled in.
    ContainerKind = Literal["deque", "lru_cache", "queue", "trimmed", "slots"]

    # `raw.Value` says which fields each of these has.
    ValueKind = Literal[
        "missing", "none", "bool", "int", "float", "str", "range", "list", "tuple", "dict", "set",
        "deque", "array", "clock", "function", "class", "module", "object",
    ]  # fmt: skip
else:
    StreamRole = ActivityKind = ArgumentKind = KerasRunKind = PhaseKind = LoopKind = str
    WorkKind = HandlerUnit = ReferenceScope = ContainerKind = ValueKind = str
    KeeperUse = DataOrigin = AdoptionKind = PatchVerdict = str
