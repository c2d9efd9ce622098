"""Redacts a command line down to its program, script, option names and harmless values."""

import posixpath
import re
import shlex
from collections.abc import Callable, Iterable, Sequence

from tfleak.bundle import harmless
from tfleak.bundle.harmless import OMITTED
from tfleak.bundle.identity import regex_for_any
from tfleak.recording.secrets import is_secret_name

_SCRIPT = re.compile(r"[^\s:=@?;&|]+\.(?i:py|ipynb|sh)")
_PYTHON = re.compile(r"python[\d.]*t?")
_ENDS_IN_PYTHON_COMMAND = re.compile(rf"(?<!\S){_PYTHON.pattern}(?: -[bBdEiImOPqsSuv])*$")
_ENDS_IN_SHELL_COMMAND = re.compile(r"(?<!\S)(?:ba|da|z)?sh(?: -\w+)* -\w*c$")
_FLAG = re.compile(r"-[^=]+")
_OPTION = re.compile(r"--?[A-Za-z].*|&&?|\|\|?|;", re.DOTALL)  # or what starts another command
_SETTING = re.compile(r"(?<![\w.-])([\w.-]+)[=:]")
_SWITCHES = ("true", "false", "none", "on", "off", "yes", "no")
_CONTEXT_WORDS = 5  # how many earlier words decide what a word is
_MAX_VALUES = 200


def redact_command(command: Sequence[str], redact_path: Callable[[str], str]) -> list[str]:
    """Return the command as it may be shared. `redact_path` is applied to the script's path."""
    program = posixpath.basename(command[0]) if command else ""
    # A process can put any text in place of its command.
    if re.fullmatch(r"[\w.+-]+", program) and not re.search(r"[\s=]", command[0]):
        return _redact_words([program], command[1:], redact_path)
    return _redact_words([], command, redact_path)


def private_values_pattern(commands: Iterable[Sequence[str]]) -> re.Pattern[str]:
    """Return a pattern that finds the commands' private arguments inside other text.

    A job may build a name, such as a layer's, from one of its arguments.
    """
    typed = " ".join(word for command in commands for word in command[1:])
    words = dict.fromkeys(re.findall(r"""(?<![^\s='"])\w[\w.-]{2,99}(?![^\s'"])""", typed))
    values = [word for word in words if not harmless.is_harmless(word)][:_MAX_VALUES]
    return re.compile(rf"(?<![^\W_])(?:{regex_for_any(values)})(?![^\W_])", re.IGNORECASE)


def secret_values(command: Sequence[str]) -> list[str]:
    """Return the values that the command gives to secret-like options and settings."""
    values = []
    for word, start in zip(command, _secret_starts(command), strict=True):
        if start is not None and not _SCRIPT.fullmatch(word):
            values.append(word[start:])
        elif " " in word and len(inner := _split(word)) > 1:  # a shell's command line
            values += secret_values(inner)
    return values


def _secret_starts(words: Sequence[str]) -> list[int | None]:
    """Return, for each word, the index at which a secret value starts in it, or None."""
    starts: list[int | None] = []
    follows_secret_name = False
    for word in words:
        if follows_secret_name and not _OPTION.fullmatch(word):
            start: int | None = 0  # an option may take several values
        else:
            start = _value_of_secret_setting(word)
            is_bare_name = re.fullmatch(r"[\w.-]+[=:]?", word) and not _SCRIPT.fullmatch(word)
            follows_secret_name = bool(is_bare_name) and _names_a_secret(word)
        if start is not None and word[start:].lower() in ("", *_SWITCHES):
            start = None
        starts.append(start)
    return starts


def _names_a_secret(word: str) -> bool:
    """Judge a dotted name such as `db.password` by its last part, which a file's name lacks."""
    return word == "-p" or is_secret_name(word.rpartition(".")[2])


def _value_of_secret_setting(word: str) -> int | None:
    """Return where the value starts in a word such as `--pin=4821`, `db.pin=4821` or `-p4821`."""
    if re.fullmatch(r"-p\d+", word):
        return len("-p")
    if " " in word:
        return None  # such a word is never shared whole
    for setting in _SETTING.finditer(word):
        if _names_a_secret(setting[1]):
            return setting.end()
    return None


def _redact_words(
    prefix: list[str], words: Sequence[str], redact_path: Callable[[str], str]
) -> list[str]:
    """Return `prefix`, which is already safe to share, followed by the redacted words."""
    shown = list(prefix)
    has_script = any(_SCRIPT.fullmatch(word) for word in prefix)
    previous = ""
    for word, secret_start in zip(words, _secret_starts(words), strict=True):
        context = " ".join(shown[-_CONTEXT_WORDS:])
        basename = posixpath.basename(word)
        follows_flag = bool(_FLAG.fullmatch(previous))
        python_command = None
        if not has_script and not word.startswith("-"):
            python_command = _ENDS_IN_PYTHON_COMMAND.search(context)
        # Further on than the first word, `python` may be an option's value.
        is_run_by_python = python_command is not None and python_command[0] == " ".join(shown)

        if _ENDS_IN_SHELL_COMMAND.search(context):
            shown.append(" ".join(_redact_words([], _split(word), redact_path)))
        elif python_command and previous == "-m":
            shown.append(basename)
            has_script = True
        elif is_run_by_python or (not has_script and _SCRIPT.fullmatch(word)):
            shown.append(redact_path(word))
            has_script = True
        elif _PYTHON.fullmatch(basename) or basename in ("bash", "sh", "zsh"):
            shown.append(basename)
            if not follows_flag:  # another command starts, with a script of its own
                has_script = False
        elif secret_start == 0:
            shown.append(OMITTED)
        else:
            if secret_start is not None:
                word = word[:secret_start] + OMITTED
            shown.append(_redact_argument(word, follows_flag))
        previous = word
    return shown


def _redact_argument(word: str, follows_flag: bool) -> str:
    """Keep the name of an option or a `name=value` setting, and its value only if harmless."""
    if harmless.is_harmless(word):
        return word
    name, equals, value = word.partition("=")
    if re.match(r"-[A-Za-z]", word) and not harmless.is_harmless(name[1:]):
        return word[:2] + harmless.keep_or_omit(word[2:])  # as in -pVALUE
    redacted = name + equals + harmless.keep_or_omit(value)
    if word.startswith("--") and harmless.is_name(name[2:].lower()):
        return redacted
    # After a flag, the whole word may be that flag's value.
    is_setting = bool(value.strip("=")) and not follows_flag
    if (is_setting or word.startswith("-")) and harmless.is_name(name.lstrip("-+~")):
        return redacted
    return OMITTED


def _split(line: str) -> list[str]:
    """Split a shell's command line into words. Omit the whole line if it cannot be parsed."""
    try:
        return shlex.split(line.replace("\\\n", ""))
    except ValueError:
        return [OMITTED]
