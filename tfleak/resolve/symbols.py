"""Names the native functions of a recording, from the libraries' own symbol tables.

It uses only the standard library, because `tfleak.watch()` may run it in the job's environment.
"""

import contextlib
import ctypes
import mmap
import re
import struct
from collections import defaultdict
from collections.abc import Iterator

from tfleak.recording.events import NativeStacks, Symbol, UserText
from tfleak.recording.streams import Recording

# The structures of 64-bit little-endian ELF (see elf(5)), skipping the fields that are not read.
# Elf64_Ehdr: the start of e_ident, e_phoff, e_shoff, e_phentsize, e_phnum, e_shentsize, e_shnum
_HEADER = struct.Struct("<6s26xQQ6xHHHH")
_SEGMENT = struct.Struct("<I12xQ")  # Elf64_Phdr: p_type, p_vaddr
_SECTION = struct.Struct("<4xI16xQQI")  # Elf64_Shdr: sh_type, sh_offset, sh_size, sh_link
_SYMBOL = struct.Struct("<IB3xQ8x")  # Elf64_Sym: st_name, st_info, st_value
_MAGIC = b"\x7fELF\x02\x01"
_PT_LOAD = 1
_SYMBOL_TABLES = (2, 11)  # SHT_SYMTAB and SHT_DYNSYM
_STT_FUNC = 2
_ANONYMOUS = "(anonymous namespace)"
_OPERATOR = re.compile(r"operator(?:\(\)|<<=?|>>=?|<=>|[<>]=?|->\*?)")
_MAX_NAME_LENGTH = 200


def missing(recording: Recording) -> list[Symbol]:
    """Look up the names of the native functions that the recording has not yet named.

    Call this only for a recording that was made here, since it says which files are opened.
    """
    symbols = []
    for library, offsets in _unnamed_offsets(recording).items():
        names: dict[int, bytes] = {}
        # The library may have been deleted, or may not be an ELF file.
        with contextlib.suppress(OSError, ValueError, struct.error):
            names = dict(_functions_at(library, offsets))
        for offset in offsets:
            name = readable(names.get(offset, b""))
            symbols.append(Symbol(library, offset, UserText(name)))
    return symbols


def _unnamed_offsets(recording: Recording) -> dict[UserText, set[int]]:
    """Map each library to the offsets of its functions that have no Symbol event."""
    named = {(symbol.library, symbol.offset) for symbol in recording.all(Symbol)}
    latest = {}  # only the last stacks for each line of each process are used
    for index, stream in enumerate(recording.agents):
        for event in stream.all(NativeStacks):
            latest[index, event.line] = event
    unnamed: dict[UserText, set[int]] = defaultdict(set)
    for event in latest.values():
        for function in event.functions:
            library = event.libraries[function.library]
            if (library, function.offset) not in named:
                unnamed[library].add(function.offset)
    return unnamed


def _functions_at(path: str, offsets: set[int]) -> Iterator[tuple[int, bytes]]:
    """Yield (offset, mangled name) for each function that starts at one of these offsets."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        magic, phoff, shoff, phentsize, phnum, shentsize, shnum = _HEADER.unpack_from(data)
        if magic != _MAGIC:
            return
        # Offsets count from the page at which the first segment is loaded.
        segments = (_SEGMENT.unpack_from(data, phoff + n * phentsize) for n in range(phnum))
        base = min(start for kind, start in segments if kind == _PT_LOAD) & -mmap.PAGESIZE
        addresses = {base + offset for offset in offsets}
        sections = [_SECTION.unpack_from(data, shoff + n * shentsize) for n in range(shnum)]
        for kind, start, size, link in sections:
            if kind not in _SYMBOL_TABLES:
                continue
            for name_offset, info, address in _SYMBOL.iter_unpack(data[start : start + size]):
                if address in addresses and info & 0xF == _STT_FUNC:
                    string_table = sections[link][1]
                    name_start = string_table + name_offset
                    yield address - base, data[name_start : data.find(b"\0", name_start)]


def readable(symbol: bytes) -> str:
    """Return a symbol's demangled name, without parameters, return type or template arguments."""
    text = _demangled(symbol.partition(b".")[0]).replace(_ANONYMOUS, "{anonymous}")
    kept = []
    depth = 0  # of nested brackets
    for token in re.findall(rf"{_OPERATOR.pattern}|\[abi:\w+\]|\w+|.", text):
        if token in (">", ")"):
            depth -= 1
        if depth == 0 and not token.startswith("[abi:"):
            kept.append(token)
        if token in ("<", "("):
            depth += 1
    text = re.sub(r"(?<!operator)\(\)(?: const)?(?: &+)?", "", "".join(kept))
    name = re.search(r"(?:\S*operator .*|\S*)$", text)
    return name[0][:_MAX_NAME_LENGTH] if name else ""


def _demangled(symbol: bytes) -> str:
    with contextlib.suppress(OSError):
        library = ctypes.CDLL("libstdc++.so.6")
        demangle = library["__cxa_demangle"]
        demangle.restype = ctypes.c_void_p
        if symbol.startswith(b"_Z") and (text := demangle(symbol, None, None, None)):
            symbol = ctypes.string_at(text)
            ctypes.CDLL(None).free(ctypes.c_void_p(text))
    return symbol.decode("utf-8", "replace")
