"""Reads and writes another process's memory, and finds symbols in its libraries.

Symbols are read from memory, since a job that has been up for days may have outlived its files.
"""

import os
import struct
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from mmap import PAGESIZE
from pathlib import Path
from typing import Any, NamedTuple

# These have their names from <elf.h>. See elf(5).
_PT_LOAD, _PT_DYNAMIC = 1, 2
_PF_X = 1
_DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_GNU_HASH = 4, 5, 6, 0x6FFFFEF5
_ELF_HEADER = "<18xH12xQ14xHH"  # e_machine, e_phoff, e_phentsize, e_phnum
_PROGRAM_HEADER = "<II8xQ16xQ"  # p_type, p_flags, p_vaddr, p_memsz
_SYMBOL = "<IxxHQ8x"  # st_name, st_shndx, st_value


class Mapping(NamedTuple):
    """One line of /proc/PID/maps."""

    start: int
    end: int
    offset: int
    path: str


class ProcessMemory:
    """The memory of another process.

    Opening it needs the same permission as ptrace. After an exec, every access raises OSError.
    """

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._descriptor = os.open(f"/proc/{pid}/mem", os.O_RDWR)
        self.read_mappings()

    def read_mappings(self) -> None:
        self.mappings = []
        for line in Path(f"/proc/{self.pid}/maps").read_bytes().splitlines():
            span, _, offset, _, _, *name = line.split(None, 5)
            start, end = (int(edge, 16) for edge in span.split(b"-"))
            path = os.fsdecode(b"".join(name)).removesuffix(" (deleted)")
            self.mappings.append(Mapping(start, end, int(offset, 16), path))

    def mapping_at(self, address: int) -> Mapping | None:
        found = self.mappings[bisect_right(self.mappings, address, key=lambda m: m.start) - 1]
        return found if found.start <= address < found.end else None

    def library(self, path: str) -> "Library | None":
        """Return the library at this path, or None unless it is loaded and is 64-bit ELF."""
        for mapping in self.mappings:
            is_start_of_file = mapping.path == path and mapping.offset == 0
            if is_start_of_file and self.read(mapping.start, 5) == b"\x7fELF\2":
                return Library(self, mapping.start, path)
        return None

    def read(self, address: int, size: int) -> bytes:
        data = os.pread(self._descriptor, size, address)
        if len(data) < size:
            raise ProcessLookupError
        return data

    def unpack(self, layout: str, address: int) -> tuple[Any, ...]:
        return struct.unpack(layout, self.read(address, struct.calcsize(layout)))

    def write(self, address: int, data: bytes) -> None:
        if os.pwrite(self._descriptor, data, address) < len(data):
            raise ProcessLookupError

    def close(self) -> None:
        os.close(self._descriptor)


class _Segment(NamedTuple):
    kind: int
    flags: int
    address: int
    size: int


class Library:
    """A shared library or executable, as it is loaded in another process."""

    def __init__(self, memory: ProcessMemory, start: int, path: str) -> None:
        self.path = path
        self._memory = memory
        self.machine, headers, size, count = memory.unpack(_ELF_HEADER, start)
        self._segments = [
            _Segment(*memory.unpack(_PROGRAM_HEADER, start + headers + n * size))
            for n in range(count)
        ]
        first = min(segment.address for segment in self._segments if segment.kind == _PT_LOAD)
        self._base = start - (first & -PAGESIZE)

    def find(self, name: str) -> int | None:
        """Return the address of a function, or None if this library does not define it."""
        wanted = name.encode() + b"\0"
        for index in self._candidates(name):
            at = self._tables[_DT_SYMTAB] + index * struct.calcsize(_SYMBOL)
            text, section, address = self._memory.unpack(_SYMBOL, at)
            if (
                section
                and self._memory.read(self._tables[_DT_STRTAB] + text, len(wanted)) == wanted
            ):
                return int(self._base + address)
        return None

    def spare_code(self, size: int) -> int | None:
        """Return the address of `size` unused executable bytes, in the last page of its code."""
        for segment in self._segments:
            end = self._base + segment.address + segment.size
            start = end + -end % 16
            is_code = segment.kind == _PT_LOAD and segment.flags & _PF_X
            if is_code and -start % PAGESIZE >= size:
                return int(start)
        return None

    @cached_property
    def _tables(self) -> dict[int, int]:
        """Map each tag of the dynamic section to an absolute address.

        glibc relocates these addresses in place, except in a read-only dynamic section.
        """
        dynamic = (segment for segment in self._segments if segment.kind == _PT_DYNAMIC)
        entries = b"".join(self._memory.read(self._base + d.address, d.size) for d in dynamic)
        return {
            tag: value if value >= self._base else value + self._base
            for tag, value in struct.iter_unpack("<qQ", entries)
        }

    def _candidates(self, name: str) -> Iterator[int]:
        """Yield the indexes of the symbols that may have this name."""
        unpack = self._memory.unpack
        if _DT_GNU_HASH not in self._tables:
            yield from range(unpack("<4xI", self._tables[_DT_HASH])[0] if self._tables else 0)
            return
        count, first, filter_words = unpack("<III", self._tables[_DT_GNU_HASH])
        buckets = self._tables[_DT_GNU_HASH] + 16 + 8 * filter_words
        code = 5381  # the GNU hash
        for letter in name.encode():
            code = (code * 33 + letter) % (1 << 32)
        [index] = unpack("<I", buckets + 4 * (code % count))
        while index:
            yield index
            is_last = unpack("<I", buckets + 4 * (count + index - first))[0] & 1
            index = 0 if is_last else index + 1
