"""The file format between capture and analysis. Standard library only, Python 3.7 and later.

A recording is a folder with one stream for each process. A stream is a sequence of events, one JSON
object on each line. Its files share a stem, which is their path without the suffix. It begins in
its head, STEM.jsonl, and continues in numbered parts. Thinning merges old parts into the head and
drops most of their samples, so that a long job's recording stays small.

    events/            the dataclass of each event
    writer.py          `StreamWriter` appends events
    reader.py          `read_recording` returns a `Recording` of `Stream`s, which are in streams.py
    parts.py           names and finds a stream's files
    thinning.py        drops old samples and keeps their extremes
    status_file.py     an agent's latest progress, for the supervisor
    pause_requests.py  the supervisor's request that an agent pause
    snapshot.py        what replaces the status file in a bundle
    origin.py          tells a recording that was made here from a copy
    written_files.py   reads the ledger's list of the files that the job wrote
    secrets.py         checksums by which redaction finds a secret in a name
    private_files.py   opens files that only their owner can read
    system_calls.py    writes without giving up the GIL
"""
