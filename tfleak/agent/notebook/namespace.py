"""A notebook's variables, beside which IPython keeps many of its own."""

from __future__ import annotations

import re
from typing import Any

_IPYTHONS = re.compile(r"_oh|_dh|_ih|In|_i+|_i\d+|_\d+|get_ipython|exit|quit")


def is_notebook_namespace(variables: dict[str, Any]) -> bool:
    return type(variables.get("_oh")) is dict and "get_ipython" in variables


def user_variables(variables: dict[str, Any]) -> dict[str, Any]:
    """A cell's value goes by the user's name for it, or else by `Out`, never by `_` or `_3`."""
    if not is_notebook_namespace(variables):
        return variables
    outputs = set(map(id, list(variables["_oh"].values())))
    return {
        name: value
        for name, value in list(variables.items())
        if type(name) is str
        and not _IPYTHONS.fullmatch(name)
        and (name.strip("_") or id(value) not in outputs)
    }
