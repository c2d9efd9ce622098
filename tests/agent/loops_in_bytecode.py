"""Prints, as JSON, the loops that the agent finds in the bytecode of some files.

Each interpreter under test runs this. A line's instructions can be in several places, and for each
it gives the loops around it, as (first line, last line, is_while, variable, counts_by_one).
"""

import dis
import json
import sys
from types import CodeType

from tfleak.agent.python.code_loops import LoopFinder


def loops_by_line(path):
    with open(path, "rb") as file:
        codes = [compile(file.read(), path, "exec")]
    found = {}
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        if code.co_name.startswith("<") and code.co_name != "<module>":
            continue  # a lambda or a comprehension shares its lines with the code around it
        finder = LoopFinder(code)
        for offset, line in dis.findlinestarts(code):
            if line:
                loops = [loop[3:] for loop in finder.loops_at(code, offset)]
                found.setdefault(line, []).append(loops)
    return found


print(json.dumps({path: loops_by_line(path) for path in sys.argv[1:]}))
