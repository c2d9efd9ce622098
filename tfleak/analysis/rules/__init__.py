"""The causes that tfleak can name. Every `Rule` declared in a subpackage is registered here.

"Adding a rule" in docs/contributing.md has an example.

    rule          what a rule is given (`Case`) and returns (`Explanation`). Start here.
    datasets/     rules about tf.data stages
    tensorflow/   rules about traces, graphs, models and TensorFlow's native caches
    python/       rules about Python objects that keep memory alive
    system/       rules about allocators, native code and other processes
    unexplained   the fallback, for growth that no rule explains
    facts         what to say about growth whose cause is unknown
    blocks        helpers that describe the sample of a line's native blocks
    keepers       helpers that find and describe an account's keepers
    deletions     helpers about the job's `del` statements

Beside a rule, `_describe_*` writes the text of its finding, and `_fixes_for_*` chooses the fixes. A
module whose name starts with an underscore has helpers for its own subpackage.
"""

import importlib
import pkgutil

from tfleak.analysis.rules.rule import Rule


def _find_rules(subject: str) -> list[Rule]:
    """Import every module of a subpackage, and return the rules that they declare."""
    package = importlib.import_module(f"{__name__}.{subject}")
    rules: list[Rule] = []
    for module_info in pkgutil.iter_modules(package.__path__):
        module = importlib.import_module(f"{package.__name__}.{module_info.name}")
        rules.extend(value for value in vars(module).values() if isinstance(value, Rule))
    return rules


BY_SUBJECT = {name: _find_rules(name) for name in ("datasets", "tensorflow", "python", "system")}
RULES = [rule for rules in BY_SUBJECT.values() for rule in rules]
