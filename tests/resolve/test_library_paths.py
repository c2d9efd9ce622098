"""Runs small libraries in this process, and resolves the paths that the agent records in them."""

import runpy
import sys
import textwrap
import types

import pytest

from tfleak.agent.python import library_paths
from tfleak.recording.events import Call, Opened, Stage
from tfleak.recording.streams import Stream
from tfleak.resolve.library_paths import complete_library_paths
from tfleak.source.index import Sources


@pytest.fixture
def path_in(tmp_path):
    """Call `build` in a library with this source, and return the path to its call of `cache`."""

    def run(source, *arguments):
        file = tmp_path / "site-packages" / "kit.py"
        file.parent.mkdir()
        file.write_text(textwrap.dedent(source))
        call = Call([], "cache")

        def cache(*_):
            call.library_path = library_paths.describe(
                library_paths.frames_below_user(sys._getframe(1))
            )

        runpy.run_path(str(file), {"cache": cache})["build"](*arguments)
        stream = Stream(Opened(2, "agent", 1, 0, 0), [Stage(1, call)])
        complete_library_paths(stream, Sources({str(file): file.read_text()}))
        return call.library_path

    return run


def values(named):
    return {item.name: item.value for item in named}


def guards(record):
    return [(guard.condition, guard.outcome, values(guard.values)) for guard in record.guards]


def test_each_frame_has_its_own_guards_and_values(path_in):
    source = """\
        def build(params, training):
            if training:
                if params.data.cache:
                    helper(params.data.size)

        def helper(size):
            cache(2 * size)
    """
    params = types.SimpleNamespace(data=types.SimpleNamespace(cache=True, size=64))
    inner, outer = path_in(source, params, True)
    assert (inner.package, inner.frame.function, inner.frame.line) == ("kit", "helper", 7)
    assert (guards(inner), values(inner.arguments)) == ([], {"size": "64"})
    assert guards(outer) == [
        ("params.data.cache", True, {"params.data.cache": "True"}),
        ("training", True, {"training": "True"}),
    ]
    assert values(outer.arguments) == {"params.data.size": "64"}
    assert values(outer.parameters) == {"training": "True"}
    assert outer.recorded_values is None


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('if c["n"] > 9: pass\nelse: cache()', ('c["n"] > 9', False, {'c["n"]': "3"})),
        ('if not c.get("n"): return\ncache()', ('not c.get("n")', False, {'c.get("n")': "3"})),
        ('return cache() if c["n"] else c', ('c["n"]', True, {'c["n"]': "3"})),
        ('if (c["n"]  # why\n  and c):\n  cache()', ("c['n'] and c", True, {'c["n"]': "3"})),
        ('if c["mode"] == "ram": cache()', ('c["mode"] == "ram"', True, {'c["mode"]': '"ram"'})),
        ('if c["folder"]: cache()', ('c["folder"]', True, {'c["folder"]': '"..."'})),
        ("if not c: raise ValueError\ncache()", None),
        ("if c: pass\ncache()", None),
        ("if cache(): pass", None),
    ],
)
def test_forms_of_condition(path_in, body, expected):
    source = "def build(c):\n" + textwrap.indent(body, "  ")
    [record] = path_in(source, {"n": 3, "mode": "ram", "folder": "/data/acme"})
    assert guards(record) == ([expected] if expected else [])


def test_no_code_of_the_settings_runs(path_in):
    class Settings:
        reads = 0

        @property
        def keep(self):
            Settings.reads += 1
            return True

    [record] = path_in("def build(s):\n  if s.keep:\n    cache()", Settings())
    assert (guards(record), Settings.reads) == ([("s.keep", True, {})], 1)


def test_a_path_that_ran_once_gives_way_to_one_that_repeats():
    paths = library_paths.CommonestPaths()
    leads = [paths.takes_lead(1, path) for path in ["setup", "loop", "loop", "loop", "setup"]]
    assert leads == [True, False, True, False, False]
