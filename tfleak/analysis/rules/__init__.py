"""The causes that tfleak can name. Every `Rule` declared in a subpackage is registered here."""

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
