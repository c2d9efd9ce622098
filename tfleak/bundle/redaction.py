"""Makes a recording safe to share. Whatever is shared is made from the result."""

import functools
import posixpath
import re
from collections.abc import Mapping
from dataclasses import replace

from tfleak.bundle import arguments, fields, harmless, source_lines
from tfleak.bundle.harmless import OMITTED
from tfleak.bundle.identity import HOME, PROJECT, USER, Identity, Paths
from tfleak.bundle.secret_detection import SecretNames
from tfleak.bundle.vocabulary import LIBRARIES, TYPES
from tfleak.recording.events import (
    Argument,
    Event,
    Frame,
    Gpu,
    Keeper,
    Launch,
    Line,
    NamedValue,
    Symbol,
)
from tfleak.recording.events.raw import RawFact
from tfleak.recording.secrets import is_secret_name
from tfleak.recording.snapshot import Snapshot
from tfleak.recording.streams import Recording, Stream

# The file in a --try change, as `Change.__str__` and `Change.in_words` write it.
FILE_IN_CHANGE = re.compile(r"(?:(?<=@)|(?<= at )).+(?=:\d)", re.DOTALL)
KEYWORD_VALUES = ("True", "False", "None")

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
    """Return enough of a well-known native library's path to recognise it.

    Return None for any other library, because it may be the user's own.
    """
    name = path.rpartition("/")[2]
    if (found := _PACKAGE.fullmatch(path)) and found[2] in LIBRARIES:
        return f"/site-packages/{found[1]}"
    return name if _SYSTEM_LIBRARY.fullmatch(name) else None


class Redactor:
    """Redacts the recordings of one job's ranks, with the same placeholders in all of them.

    Each public method but `recording` is a role in fields.py. It takes a field's value and the
    record that has the field, and returns the value that may be shared.
    """

    def __init__(self, launches: Mapping[int | None, Launch]) -> None:
        self._identity = Identity(launches)
        self._paths = Paths(launches.values())
        self._private_arguments = arguments.private_values_pattern(
            launch.command for launch in launches.values()
        )
        self._string_literals: set[str] = set()  # those that remain in the shared lines
        # Each of these maps a hidden text to its placeholder.
        self._gpus: dict[str, str] = {}
        self._values: dict[str, str] = {}
        self._native_libraries: dict[str, str] = {}
        self._symbols: dict[str, str] = {}
        self._secret_names = SecretNames(launches.values())
        # The same few lines and names come again and again.
        self._text = functools.cache(self._clean_text)
        self._line = functools.cache(self._clean_line)
        self._path = functools.cache(self._clean_path)
        self._name = functools.cache(self._clean_name)

    def recording(self, recording: Recording) -> Recording:
        """Return a redacted copy of the recording."""
        # Number the whole UUIDs first, because a variable may name a GPU by a prefix of one.
        for gpu in recording.all(Gpu):
            self.uuid(gpu.uuid or "", gpu)
        self._string_literals = self._shared_string_literals(recording)
        streams = [self._stream(stream, recording.is_growing) for stream in recording.streams]
        return Recording(streams, recording.is_growing)

    def _shared_string_literals(self, recording: Recording) -> set[str]:
        """Return the string literals that remain in the source lines after redaction."""
        frames: list[Frame] = []
        for keeper in recording.all(Keeper):
            frames += keeper.stores
        for line in recording.all(Line):
            frames += line.frames
        literals: set[str] = set()
        for source in {fields.redacted(frame, self).source for frame in frames}:
            between_quotes = re.split("[\"']", source)[1::2]
            literals.update(between_quotes)
        return literals

    def _stream(self, stream: Stream, is_growing: bool) -> Stream:
        snapshot = replace(Snapshot.of(stream), was_growing=is_growing)
        # Raw facts cannot be redacted. `resolve` has removed them, unless it was skipped.
        events: list[Event] = []
        for event in stream.events:
            if not isinstance(event, RawFact):
                events.append(fields.redacted(event, self))
        return fields.redacted(snapshot, self).restore(stream.opened, events, 0)

    def _clean_text(self, text: str) -> str:
        return self._identity.text(self._secret_names.hide(self._paths.text(text)))

    def _clean_path(self, path: str) -> str:
        return self._identity.text(self._secret_names.hide(self._paths.file(path)))

    def _clean_name(self, name: str) -> str:
        return self._identity.code(self._secret_names.hide(self._paths.text(name)))

    def _clean_line(self, line: str) -> str:
        redacted = source_lines.redact_line(line, self._clean_string)
        return self._name(source_lines.without_values(redacted))

    def _clean_string(self, text: str) -> str:
        if self._secret_names.hide(text) != text:
            return OMITTED
        return self._identity.text(text)

    def _is_code(self, name: str) -> bool:
        """Return whether a key or a thread's name is from the code, not from the data."""
        return name in self._string_literals or harmless.is_harmless(name)

    def message(self, text: str, _: object) -> str:
        """Return only the type of an error's exception, because its message can quote anything."""
        found = _EXCEPTION.match(text)
        if found and (found[0] in TYPES or found[0].endswith(_EXCEPTION_SUFFIXES)):
            return self._name(found[0])
        return OMITTED

    def remark(self, text: str, _: object) -> str:
        """Hide the paths in tfleak's own words, which may quote the loader or the driver."""
        return self._paths.text(text)

    def reason(self, text: str, _: object) -> str:
        if _EXCEPTION.match(text):
            return self.message(text, None)
        return self._text(text)

    def explanation(self, text: str, _: object) -> str:
        """Redact tfleak's own sentences, which have the user's code between backticks."""
        pieces = text.split("`")
        pieces[::2] = map(self._text, pieces[::2])
        pieces[1::2] = map(self._line, pieces[1::2])
        return "`".join(pieces)

    def setting(self, text: str, _: object) -> str:
        """Return a library's version, whose commit hash would be taken for a token."""
        return self._identity.text(self._paths.text(text))

    def thread(self, name: str, _: object) -> str:
        stays = _UNNAMED_THREAD.fullmatch(name) or self._is_code(name)
        return self._text(name) if stays else OMITTED

    def label(self, text: str, _: object) -> str:
        """Keep a step's label only if it is a plain name with nothing to hide in it."""
        if harmless.is_name(self.layer(text, None).lower()):
            return text
        return "step"

    def change(self, text: str, _: object) -> str:
        return self._text(FILE_IN_CHANGE.sub(lambda file: self._path(file[0]), text))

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

    def code(self, text: str, _: object) -> str:
        return self._line(text)

    def named_value(self, text: str, named: NamedValue) -> str:
        """Keep a value of a library's variable only if it could stay as an option's value."""
        if text in KEYWORD_VALUES:
            return text
        is_harmless = harmless.is_harmless(text.strip('"')) and not is_secret_name(named.name)
        is_private = self.layer(text, named) != text
        return text if is_harmless and not is_private else OMITTED

    def raw_facts(self, *_: object) -> None:
        """Drop the raw facts that remain in a record if `resolve` has failed."""

    def function(self, name: str, _: object) -> str:
        return self._name(name)

    api = library = library_call = size_argument = owner = type = unit = function

    def layer(self, name: str, _: object) -> str:
        """Redact a name that may be built from a path, a user's name or an argument."""
        return self._private_arguments.sub(OMITTED, self._text(name))

    op = layer

    def libraries(self, names: list[str], record: object) -> list[str]:
        return [self.library(name, record) for name in names]

    def native_library(self, path: str, _: object) -> str:
        name = _public_library(path)
        return name or self._native_libraries.setdefault(
            path, f"<library-{len(self._native_libraries) + 1}>"
        )

    def native_libraries(self, paths: list[str], record: object) -> list[str]:
        return [self.native_library(path, record) for path in paths]

    def symbol(self, name: str, symbol: Symbol) -> str:
        if not name or _public_library(symbol.library):
            return name
        return self._symbols.setdefault(name, f"<function-{len(self._symbols) + 1}>")

    def expression(self, text: str, _: object) -> str:
        return self._line(source_lines.without_keys(text, self._is_code))

    def ops(self, names: list[str], record: object) -> list[str]:
        return [self.op(name, record) for name in names]

    def expressions(self, texts: list[str], record: object) -> list[str]:
        return [self.expression(text, record) for text in texts]

    def examples(self, examples: list[str], argument: Argument) -> list[str]:
        """Replace a traced argument's values, which may have been read out of a tensor.

        Types, shapes and lengths are not a tensor's contents, and stay.
        """
        if argument.kind == "object":
            return [self.type(example, argument) for example in examples]
        if argument.kind in ("shape", "dtype", "length"):
            return examples
        for example in examples:
            self._values.setdefault(example, f"<value-{len(self._values) + 1}>")
        return [self._values[example] for example in examples]

    def command(self, words: list[str], _: object) -> list[str]:
        shared = arguments.redact_command(words, self._paths.typed)
        return [self._identity.text(self._secret_names.hide(word)) for word in shared]

    def environment(self, variables: dict[str, str], record: object) -> dict[str, str]:
        """Redact the variables that affect memory. Many are lists, so go item by item."""
        redact_item = functools.partial(self._environment_item, record=record)
        return {name: re.sub(r"[^\s,:]+", redact_item, value) for name, value in variables.items()}

    def _environment_item(self, item: re.Match[str], record: object) -> str:
        """Redact a GPU's UUID, a library, or either half of an `option:value` pair."""
        text = item[0]
        if text.startswith(("GPU-", "MIG-")):
            return self.uuid(text, record)
        basename = posixpath.basename(text)
        if _ALLOCATOR.fullmatch(basename) or _SYSTEM_LIBRARY.fullmatch(basename):
            return basename if basename == text else f"{OMITTED}/{basename}"
        is_option = item.string.startswith(":", item.end()) and "/" not in text
        if is_option and harmless.is_name(text):
            return self._secret_names.hide(text)
        option = item.string[: item.start()].rpartition(",")[2]
        if option.endswith(":") and is_secret_name(option):
            return OMITTED
        return harmless.keep_or_omit(text)

    def uuid(self, text: str, _: object) -> str:
        """Replace a GPU's UUID with a placeholder.

        NVML, CUDA and the user each write a UUID in their own way, and the results must agree.
        """
        bare = re.sub(r"^(?:MIG-|GPU-)*", "", text)
        if not bare or bare.startswith("<"):
            return text
        prefix = text.removesuffix(bare)
        matches = [known for known in self._gpus if known.startswith(bare)]
        if len(matches) > 1:  # an ambiguous abbreviation must stay ambiguous
            return prefix + "<uuid>"
        whole = matches[0] if matches else bare
        return prefix + self._gpus.setdefault(whole, f"<uuid-{len(self._gpus)}>")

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
        """Drop the origin mark, so that `verify` never takes a copy for the original."""
