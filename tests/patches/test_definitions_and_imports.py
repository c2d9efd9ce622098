"""Following a call to its `def`, and naming an imported module."""

import libcst as cst
import pytest

from tfleak.patches.program import Program
from tfleak.source import definitions, imports
from tfleak.source.document import Document

HELPERS = """\
def load(path): pass
class Base:
    def step(self, x): pass
    @staticmethod
    def make(x): pass
class Trainer(Base):
    def __init__(self):
        self.loader = load
"""


def called(text):
    """Return the name of the function that the last call in a script runs, and if it is bound."""
    program = Program("/job", {"/job/main.py": text, "/job/pkg/helpers.py": HELPERS})
    document = program.document("/job/main.py")
    call = document.module.body[-1].body[0].value
    found = definitions.called_function(program, document, call)
    return found and (found.node.name.value, found.is_bound)


@pytest.mark.parametrize(
    "text, expected",
    [
        ("def f(): pass\ng = f\ng()", ("f", False)),
        ("def f(): pass\nf = print\nf()", None),
        ("from pkg.helpers import load as read\nread(1)", ("load", False)),
        ("from .pkg.helpers import load\nload(1)", ("load", False)),
        ("from pkg import helpers\nhelpers.load(1)", ("load", False)),
        ("import pkg.helpers\npkg.helpers.load(1)", ("load", False)),
        ("import pkg.helpers as h\nh.load = print\nh.load(1)", None),
        ("import numpy\nnumpy.load(1)", None),
        ("import pkg.helpers as h\nt, x = h.Trainer(), 1\nt.step(x)", ("step", True)),
        ("import pkg.helpers as h\nh.Trainer().make(1)", ("make", False)),
        ("import pkg.helpers as h\nh.Trainer().loader(1)", ("load", False)),
        ("import pkg.helpers as h\nt = h.Trainer()\nt.step = print\nt.step(1)", None),
        ("import pkg.helpers as h\nclass A(h.Base):\n def step(s): pass\nh.Base().step(1)", None),
    ],
)
def test_a_call_has_a_definition_only_if_there_is_one_possibility(text, expected):
    assert called(text) == expected


@pytest.mark.parametrize(
    "before, name, after",
    [
        ("import numpy as xp\nf()\n", "xp.copy", None),
        ("import numpy\nf()\n", "numpy.copy", None),
        ("from numpy import copy\nf()\n", "copy", None),
        ("import os\r\n\r\nf()\r\n", "np.copy", "import os\r\nimport numpy as np\r\n\r\nf()\r\n"),
        ("#!/bin/py\nf()\n", "np.copy", "#!/bin/py\nimport numpy as np\n\nf()\n"),
        ('"Doc."\nf(np)\n', "np_2.copy", '"Doc."\n\nimport numpy as np_2\n\nf(np)\n'),
        ("if a: import numpy\nf()\n", "np.copy", "import numpy as np\n\nif a: import numpy\nf()\n"),
    ],
)
def test_a_module_is_imported_only_if_the_file_has_no_name_for_it(before, name, after):
    document = Document("a.py", before)
    imported = imports.name_or_import(document, "numpy", "copy", document.find_all(cst.Call)[-1])
    assert imported.text == name
    assert imported.imported_into("a.py", before) == (after or before)
