"""The causes that tfleak knows. A rule is found here by being declared in one of the folders."""

import importlib
import pkgutil

from tfleak.analysis.rules.rule import Rule


def _declared_in(subject: str) -> list[Rule]:
    package = importlib.import_module(f"{__name__}.{subject}")
    names = (each.name for each in pkgutil.iter_modules(package.__path__))
    modules = (importlib.import_module(f"{package.__name__}.{name}") for name in names)
    return [each for module in modules for each in vars(module).values() if isinstance(each, Rule)]


BY_SUBJECT = {name: _declared_in(name) for name in ("datasets", "tensorflow", "python", "system")}
RULES = [rule for rules in BY_SUBJECT.values() for rule in rules]
