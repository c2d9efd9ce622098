"""A command as it is shared: its program, its script, its options' names, and harmless values."""

import posixpath
import re
import shlex
from collections.abc import Callable, Iterable, Sequence

from tfleak.bundle import harmless
from tfleak.bundle.harmless import OMITTED
from tfleak.recording.secrets import is_secret_name

_SCRIPT = re.compile(r"[^\s:=@?;&|]+\.(?i:py|ipynb|sh)")
_PYTHON = re.compile(r"python[\d.]*t?")
_ABOUT_TO_RUN = re.compile(rf"(?<!\S){_PYTHON.pattern}(?: -[bBdEiImOPqsSuv])*$")
_SHELL_LINE = re.compile(r"(?<!\S)(?:ba|da|z)?sh(?: -\w+)* -\w*c$")
_FLAG = re.compile(r"-[^=]+")
_OPTION = re.compile(r"--?[A-Za-z].*|&&?|\|\|?|;", re.DOTALL)  # or what starts another command
_SETTING = re.compile(r"(?<![\w.-])([\w.-]+)[=:]")
_SWITCHES = ("true", "false", "none", "on", "off", "yes", "no")
_LOOKED_BACK = 5  # words
_MOST_VALUES = 200


def shared(command: Sequence[str], path: Callable[[str], str]) -> list[str]:
    """`path` says what to call a file."""
    program = posixpath.basename(command[0]) if command else ""
    # A process can put any text in place of its command.
    is_named = re.fullmatch(r"[\w.+-]+", program) and not re.search(r"[\s=]", command[0])
    return _words([program], command[1:], path) if is_named else _words([], command, path)


def values_in(commands: Iterable[Sequence[str]]) -> re.Pattern[str]:
    """Finds the arguments that are not shared, in a name that the job made of one."""
    typed = " ".join(word for command in commands for word in command[1:])
    words = dict.fromkeys(re.findall(r"""(?<![^\s='"])\w[\w.-]{2,99}(?![^\s'"])""", typed))
    values = [word for word in words if not harmless.is_harmless(word)][:_MOST_VALUES]
    either = "|".join(map(re.escape, sorted(values, key=len, reverse=True))) or "(?!)"
    return re.compile(rf"(?<![^\W_])(?:{either})(?![^\W_])", re.IGNORECASE)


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


def _words(shown: list[str], words: Sequence[str], path: Callable[[str], str]) -> list[str]:
    has_script, previous = any(map(_SCRIPT.fullmatch, shown)), ""
    for word, secret_start in zip(words, _secret_starts(words), strict=True):
        before, name = " ".join(shown[-_LOOKED_BACK:]), posixpath.basename(word)
        runs = not has_script and not word.startswith("-") and _ABOUT_TO_RUN.search(before)
        if _SHELL_LINE.search(before):
            shown.append(" ".join(_words([], _split(word), path)))
        elif runs and previous == "-m":
            shown.append(name)
            has_script = True
        # Further on than the first word, `python` may be an option's value.
        elif (runs and runs[0] == " ".join(shown)) or (not has_script and _SCRIPT.fullmatch(word)):
            shown.append(path(word))
            has_script = True
        elif _PYTHON.fullmatch(name) or name in ("bash", "sh", "zsh"):
            shown.append(name)
            has_script = has_script and bool(_FLAG.fullmatch(previous))
        elif secret_start == 0:
            shown.append(OMITTED)
        else:
            if secret_start is not None:
                word = word[:secret_start] + OMITTED
            shown.append(_argument(word, may_be_a_value=bool(_FLAG.fullmatch(previous))))
        previous = word
    return shown


def _argument(word: str, may_be_a_value: bool) -> str:
    name, equals, value = word.partition("=")
    if harmless.is_harmless(word):
        return word
    if re.match(r"-[A-Za-z]", word) and not harmless.is_harmless(name[1:]):
        return word[:2] + harmless.value(word[2:])  # as in -pVALUE
    is_setting = value.strip("=") and not may_be_a_value
    is_flag = word.startswith("--") and harmless.is_name(name[2:].lower())
    if is_flag or ((is_setting or word[0] == "-") and harmless.is_name(name.lstrip("-+~"))):
        return name + equals + harmless.value(value)
    return OMITTED


def _split(line: str) -> list[str]:
    try:
        return shlex.split(line.replace("\\\n", ""))
    except ValueError:
        return [OMITTED]
