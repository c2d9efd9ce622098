"""Lists the scenario families and finds their scripts in scenarios/."""

import ast
import re
from dataclasses import dataclass, replace
from pathlib import Path

from tfleak.session.errors import Misuse

_PACKAGE = Path(__file__).resolve().parents[2]
_INSTALLED = _PACKAGE / "_scenarios"
_SCRIPTS = _INSTALLED if _INSTALLED.is_dir() else _PACKAGE.parent / "scenarios"


@dataclass(frozen=True)
class Variant:
    """One script of a family: either a trap or a remedy."""

    family: str
    name: str
    is_trap: bool

    @property
    def script(self) -> Path:
        return _SCRIPTS / f"{self.family}/{self.name}.py".replace("-", "_")

    @property
    def source(self) -> str:
        return self.script.read_text(encoding="utf-8")

    @property
    def summary(self) -> str:
        return ast.get_docstring(ast.parse(self.source)) or ""

    @property
    def default_mib(self) -> int:
        """The data size that the script uses unless it is given another as its only argument."""
        return int(re.findall(r"^MIB = .* else (\d+)", self.source, re.MULTILINE)[0])


@dataclass(frozen=True)
class Family:
    """A question about memory, and the scripts whose results answer it."""

    name: str
    question: str
    variants: tuple[Variant, ...]
    memory_factor: int  # the most that a variant adds to the process, as a multiple of its data
    disk_factor: int = 0
    oldest_tensorflow: tuple[int, int] = (2, 4)

    @property
    def default_mib(self) -> int:
        return self.variants[0].default_mib


def _family(
    name: str,
    question: str,
    traps: str,
    remedies: str,
    memory: int,
    disk: int = 0,
    oldest: tuple[int, int] = (2, 4),
) -> Family:
    """Build a family from space-separated variant names.

    A commonly suggested remedy that does not help counts as a trap.
    """
    names = (traps + " " + remedies).split()
    variants = tuple(Variant(name, variant, variant in traps.split()) for variant in names)
    return Family(name, question, variants, memory, disk, oldest)


FAMILIES = (
    _family(
        "reinit",
        "How do I swap in new training data without leaking?",
        traps="rebuild rebuild-and-collect",
        remedies="reset-graph placeholder generator eager",
        memory=150,
        oldest=(1, 15),
    ),
    _family(
        "feeding",
        "Constant, placeholder, variable or repeat(): which saves memory, and at what cost?",
        traps="constant strings-constant",
        remedies="placeholder variable repeat strings-placeholder strings-repeat",
        memory=20,
        oldest=(1, 15),
    ),
    _family(
        "tensor-slices",
        "Why does from_tensor_slices hold my arrays, and what frees them?",
        traps="arrays delete-arrays delete-all flat-map pinned-to-cpu",
        remedies="generator memmap",
        memory=6,
        disk=2,
    ),
    _family(
        "cache-prefetch",
        "What does each placement of cache and prefetch cost?",
        traps="cache-after-map cache-after-repeat prefetch-many",
        remedies="cache-before-map cache-to-file prefetch-one prefetch-autotune",
        memory=6,
        disk=2,
    ),
    _family(
        "records",
        "How many TFRecord records are in memory at once?",
        traps="shuffle-decoded shuffle-batches prefetch-batches",
        remedies="shuffle-raw",
        memory=5,
        disk=2,
    ),
    _family(
        "episodes",
        "Why does a shuffle of frames from episodes grow long after its buffer is full?",
        traps="slices identity",
        remedies="unbatch",
        memory=8,
        oldest=(2, 9),
    ),
    _family(
        "stale-samples",
        "Why do old samples still arrive after I removed prefetch?",
        traps="prefetch no-prefetch",
        remedies="no-injection new-iterator",
        memory=30,
        oldest=(2, 10),
    ),
    _family(
        "retracing",
        "Why does a tf.function grow with every call?",
        traps="python-number",
        remedies="tensor",
        memory=300,
    ),
    _family(
        "keras-loop",
        "Why does a search over Keras models grow, even with clear_session()?",
        traps="keep-models clear-session",
        remedies="reuse-model",
        memory=50,
    ),
    _family(
        "serving",
        "Why does a model server grow with every request?",
        traps="answer-log any-length",
        remedies="bounded",
        memory=450,
    ),
    _family(
        "allocator",
        "Why is the process still large after the memory was freed?",
        traps="fragmented",
        remedies="trimmed",
        memory=2,
    ),
)


def find(name: str) -> Family:
    """Look up FAMILY, or FAMILY/VARIANT, which gives a family with only that variant."""
    family_name, _, variant_name = name.removesuffix(".py").replace("_", "-").partition("/")
    families = {family.name: family for family in FAMILIES}
    if family_name not in families:
        raise Misuse(f"There is no scenario {name}. Choose from: {', '.join(sorted(families))}.")
    family = families[family_name]
    chosen = tuple(variant for variant in family.variants if variant_name in ("", variant.name))
    if not chosen:
        names = ", ".join(variant.name for variant in family.variants)
        raise Misuse(f"{family.name} has no variant {variant_name}. Choose from: {names}.")
    return replace(family, variants=chosen)
