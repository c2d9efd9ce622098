"""Tells a notebook's own variables from the many that IPython keeps beside them."""

from __future__ import annotations

import re
from typing import Any

_IPYTHON_NAMES = re.compile(r"_oh|_dh|_ih|In|_i+|_i\d+|_\d+|get_ipython|exit|quit")


def is_notebook_namespace(variables: dict[str, Any]) -> bool:
    return type(variables.get("_oh")) is dict and "get_ipython" in variables


def user_variables(variables: dict[str, Any]) -> dict[str, Any]:
    """Return a namespace without the names that IPython has added to it.

    A cell's value is then known by the user's name for it, or else through `Out`, and never as `_`
    or `_3`.
    """
    if not is_notebook_namespace(variables):
        return variables
    outputs = set(map(id, list(variables["_oh"].values())))
    kept = {}
    for name, value in list(variables.items()):
        if type(name) is not str or _IPYTHON_NAMES.fullmatch(name):
            continue
        is_recent_output = not name.strip("_") and id(value) in outputs
        if not is_recent_output:
            kept[name] = value
    return kept
