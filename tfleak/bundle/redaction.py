"""Makes a recording safe to share. Whatever is shared is made from the result."""

import functools
import posixpath
import re
from collections.abc import Mapping
from dataclasses import replace

from tfleak.bundle import arguments, contents, fields, harmless, lines
from tfleak.bundle.harmless import OMITTED
from tfleak.bundle.identity import HOME, USER, Identity
from tfleak.bundle.paths import PROJECT, Paths
from tfleak.bundle.secret_names import SecretNames
from tfleak.bundle.vocabulary import LIBRARIES, TYPES
from tfleak.recording.events import Argument, Frame, Gpu, Keeper, Launch, Line, Symbol
from tfleak.recording.secrets import is_secret_name
from tfleak.recording.snapshot import Snapshot
from tfleak.recording.streams import Recording, Stream

PLACE = re.compile(r"(?:(?<=@)|(?<= at )).+(?=:\d)", re.DOTALL)  # the file in a --try

_EXCEPTION = re.compile(r"\w+(?=:)|\w+(?:Error|Exception)$")
_EXCEPTION_SUFFIXES = ("Error", "Exception", "Warning")
# A template's lines are run under its own name.
_NOT_PYTHON = re.compile(r"\.(?:html?|j2|jinja2?|json|mako|sql|tm?pl|txt|xml|ya?ml)$")
_UNNAMED_THREAD = re.compile(
    r"MainThread|a thread of TensorFlow's|Thread(?:PoolExecutor)?-[\d_]+(?: \(\w+\))?"
)
_ALLOCATOR = re.compile(r"lib(?:tc|je|mi)malloc[\w.]*")
_PACKAGE = re.compile(r".*(?:-packages|lib-dynload)/((\w+).*)")
_SYSTEM_LIBRARY = re.compile(
    r"python[\d.]*|lib(?:c|m|stdc\+\+|gcc_s|pthread|ffi|python[\d.]*[mt]?|gomp|z"
    r"|cu(?:da|dart|dnn\w*|blas\w*)|nccl|tensorflow\w*)(?:-[\d.]+)?\.so[\d.]*"
)


def _public_library(path: str) -> str | None:
    """Enough of its path to be known again. Any other library may be the user's own."""
    name = path.rpartition("/")[2]
    if (found := _PACKAGE.fullmatch(path)) and found[2] in LIBRARIES:
        return f"/site-packages/{found[1]}"
    return name if _SYSTEM_LIBRARY.fullmatch(name) else None


class Redactor:
    """For the ranks of one job. Each public method but `recording` is a role in fields.py."""

    def __init__(self, launches: Mapping[int | None, Launch]) -> None:
        self._identity = Identity(launches)
        self._paths = Paths(launches.values())
        self._arguments = arguments.values_in(launch.command for launch in launches.values())
        self._written: set[str] = set()  # the strings that the shared lines have
        self._gpus: dict[str, str] = {}
        self._values: dict[str, str] = {}
        self._native: dict[str, str] = {}
        self._symbols: dict[str, str] = {}
        self._secret_names = SecretNames(launches.values())
        # The same few lines and names come again and again.
        self._text = functools.cache(self._clean_text)
        self._line = functools.cache(self._clean_line)
        self._path = functools.cache(self._clean_path)
        self._name = functools.cache(self._clean_name)

    def recording(self, recording: Recording) -> Recording:
        for gpu in recording.all(Gpu):
            self.uuid(gpu.uuid or "", gpu)  # before a variable names one by its start
        quoted = [frame for keeper in recording.all(Keeper) for frame in keeper.stores]
        quoted += (frame for line in recording.all(Line) for frame in line.frames)
        code = {fields.redacted(frame, self).source for frame in quoted}
        self._written = {part for line in code for part in re.split("[\"']", line)[1::2]}
        streams = [self._stream(stream, recording.is_growing) for stream in recording.streams]
        return Recording(streams, recording.is_growing)

    def _stream(self, stream: Stream, is_growing: bool) -> Stream:
        snapshot = replace(Snapshot.of(stream), was_growing=is_growing)
        events = [fields.redacted(event, self) for event in stream.events]
        return fields.redacted(snapshot, self).restore(stream.opened, events, 0)

    def _clean_text(self, text: str) -> str:
        return self._identity.text(self._secret_names.hide(self._paths.text(text)))

    def _clean_path(self, path: str) -> str:
        return self._identity.text(self._secret_names.hide(self._paths.file(path)))

    def _clean_name(self, name: str) -> str:
        return self._identity.code(self._secret_names.hide(self._paths.text(name)))

    def _clean_line(self, line: str) -> str:
        return self._name(contents.without_values(lines.shared(line, self._clean_string)))

    def _clean_string(self, text: str) -> str:
        if self._secret_names.hide(text) != text:
            return OMITTED
        return self._identity.text(text)

    def _is_code(self, name: str) -> bool:
        """A key or a thread's name may as well have come from the job's data."""
        return name in self._written or harmless.is_harmless(name)

    def message(self, text: str, _: object) -> str:
        """Return only the type of an error's exception, because its message can quote anything."""
        found = _EXCEPTION.match(text)
        if found and (found[0] in TYPES or found[0].endswith(_EXCEPTION_SUFFIXES)):
            return self._name(found[0])
        return OMITTED

    def remark(self, text: str, _: object) -> str:
        """tfleak's own words, which may quote the loader's or the driver's."""
        return self._paths.text(text)

    def reason(self, text: str, _: object) -> str:
        return self.message(text, _) if _EXCEPTION.match(text) else self._text(text)

    def setting(self, text: str, _: object) -> str:
        """Return a library's version, whose commit hash would be taken for a token."""
        return self._identity.text(self._paths.text(text))

    def thread(self, name: str, _: object) -> str:
        stays = _UNNAMED_THREAD.fullmatch(name) or self._is_code(name)
        return self._text(name) if stays else OMITTED

    def label(self, text: str, _: object) -> str:
        return text if harmless.is_name(self.layer(text, _).lower()) else "step"

    def change(self, text: str, _: object) -> str:
        return self._text(PLACE.sub(lambda file: self._path(file[0]), text))

    def changes(self, texts: list[str], record: object) -> list[str]:
        return [self.change(text, record) for text in texts]

    def file(self, path: str, _: object) -> str:
        return self._path(path)

    def directory(self, *_: object) -> str:
        return PROJECT

    def executable(self, path: str, _: object) -> str:
        return self._text(posixpath.basename(path))

    malloc = executable

    def source(self, line: str, frame: Frame) -> str:
        is_code = not (frame.in_string or _NOT_PYTHON.search(frame.file))
        return self._line(line) if is_code else OMITTED

    def function(self, name: str, _: object) -> str:
        return self._name(name)

    api = library = library_call = size_argument = owner = type = unit = function

    def layer(self, name: str, _: object) -> str:
        """Such a name is any string, and may be made from a path, a user's name or an argument."""
        return self._arguments.sub(OMITTED, self._text(name))

    op = layer

    def libraries(self, names: list[str], record: object) -> list[str]:
        return [self.library(name, record) for name in names]

    def native_library(self, path: str, _: object) -> str:
        name = _public_library(path)
        return name or self._native.setdefault(path, f"<library-{len(self._native) + 1}>")

    def native_libraries(self, paths: list[str], record: object) -> list[str]:
        return [self.native_library(path, record) for path in paths]

    def symbol(self, name: str, symbol: Symbol) -> str:
        if not name or _public_library(symbol.library):
            return name
        return self._symbols.setdefault(name, f"<function-{len(self._symbols) + 1}>")

    def expression(self, text: str, _: object) -> str:
        return self._line(contents.without_keys(text, self._is_code))

    def expressions(self, texts: list[str], record: object) -> list[str]:
        return [self.expression(text, record) for text in texts]

    def examples(self, examples: list[str], argument: Argument) -> list[str]:
        """A number may have been read out of a tensor. A shape or a length is not its content."""
        if argument.kind == "object":
            return [self.type(example, argument) for example in examples]
        if argument.kind in ("shape", "dtype", "length"):
            return examples
        return [self._values.setdefault(e, f"<value-{len(self._values) + 1}>") for e in examples]

    def command(self, words: list[str], _: object) -> list[str]:
        shared = arguments.shared(words, self._paths.typed)
        return [self._identity.text(self._secret_names.hide(word)) for word in shared]

    def environment(self, variables: dict[str, str], record: object) -> dict[str, str]:
        """Only those that change where memory goes are recorded. Many are lists."""

        def item(found: re.Match[str]) -> str:
            text, name = found[0], posixpath.basename(found[0])
            if re.match(r"GPU-|MIG-", text):
                return self.uuid(text, record)
            if _ALLOCATOR.fullmatch(name) or _SYSTEM_LIBRARY.fullmatch(name):
                return name if name == text else f"{OMITTED}/{name}"
            is_option = found.string.startswith(":", found.end()) and "/" not in text
            if is_option and harmless.is_name(text):
                return self._secret_names.hide(text)
            option = found.string[: found.start()].rpartition(",")[2]
            return (
                OMITTED if option.endswith(":") and is_secret_name(option) else harmless.value(text)
            )

        return {name: re.sub(r"[^\s,:]+", item, value) for name, value in variables.items()}

    def uuid(self, text: str, _: object) -> str:
        """NVML, CUDA and the user each write it in their own way, and they must still agree."""
        own = re.sub(r"^(?:MIG-|GPU-)*", "", text)
        if not own or own.startswith("<"):
            return text
        wholes = [known for known in self._gpus if known.startswith(own)] or [own]
        if len(wholes) > 1:  # it named no one GPU, and still must not
            return text.removesuffix(own) + "<uuid>"
        hidden = self._gpus.setdefault(wholes[0], f"<uuid-{len(self._gpus)}>")
        return text.removesuffix(own) + hidden

    def host(self, name: str, _: object) -> str:
        return self._identity.host(name)

    def home(self, *_: object) -> str:
        return HOME

    def user(self, *_: object) -> str:
        return USER

    def checksums(self, *_: object) -> list[list[int]]:
        """Drop the checksums of the job's secrets, because a short secret can be found from one."""
        return []

    def origin(self, *_: object) -> None:
        """With no mark, `verify` can never take a copy for the original."""
