"""What the user's source says about a container: its limit, and whether it is read."""

import pytest

from tfleak.agent.python import value_table
from tfleak.source import containers
from tfleak.source.capacity import UnknownCapacity, capacity
from tfleak.source.evaluate import ValueTable
from tfleak.source.index import SourceFile
from tfleak.source.trims import find_trims

UNKNOWN = "a limit that cannot be read"


class Owner:
    def __init__(self):
        self.memory, self.capacity, self.count = [0] * 10, 60, 10


def capacities(text):
    """Return the limits on `memory`, which has ten items, as has all that grows with it."""
    values = {"size": 50, "config": {"size": 70}, "step": 10, "episode": 2, "self": Owner()}
    values.update(memory=[0] * 10, rewards=[0] * 10, labels=[0] * 300, used=1000)
    mentions = value_table.mentions_in(compile(text, "job.py", "exec"))
    table = ValueTable(value_table.read_objects(values, mentions))
    file = SourceFile("job.py", text)
    found = set()
    for trim in find_trims(file, "memory"):
        try:
            found.add(capacity(file, "memory", trim, table, 10))
        except UnknownCapacity:
            found.add(UNKNOWN)
    return found - {None}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("if len(memory) > size:\n    memory.pop(0)", 50),
        ("if size <= len(self.memory):\n    del self.memory[0]", 50),
        ("while len(memory) > 2 * size:\n    memory.popitem()", 100),
        ("if len(memory) < config['size']:\n    memory.append(x)\nelse:\n    memory[i] = x", 70),
        ("if len(memory) >= config.get('size'):\n    memory.clear()", 70),
        ("memory = memory[-30:]", 30),
        ("memory[:] = memory[-size:]", 50),
        ("del memory[:-size]", 50),
        ("del memory[:max(0, len(memory) - size)]", 50),
        ("memory[step % size] = x", 50),
        ("for step in steps:\n    at = step % size\n    memory[at] = x", 50),
        ("memory[step] = x\nmemory.pop(step - size, None)", 50),
        ("rewards.append(r)\nif len(rewards) > size:\n    del rewards[:1], memory[:1]", 50),
        ("if len(memory) > size:\n    for each in (rewards, memory):\n        del each[0]", 50),
        ("if len(memory) > len(labels):\n    memory.pop(0)", 300),
        ("for step in steps:\n    if step >= 400:\n        memory.pop(0)", 400),
        ("for episode in episodes:\n    if episode % 8 == 0:\n        memory = []", 40),
        ("used += x.nbytes\nwhile used > 1 << 20:\n    memory.pop(0)", 10486),
        (
            "def add():\n    extra = len(memory) - size\n    if extra > 0:\n"
            "        del memory[:extra]",
            50,
        ),
        ("def add(most=90):\n    if len(memory) < most:\n        return\n    memory.pop(0)", 90),
        ("def trim(items):\n    del items[0]\nif len(memory) > size:\n    trim(memory)", 50),
        (
            "def add(self):\n    self.count += 1\n    if self.is_full():\n        self.evict()\n"
            "def is_full(self):\n    return self.count >= self.capacity\n"
            "def evict(self):\n    del self.memory[0]",
            60,
        ),
        (
            "def __len__(self):\n    return len(self.memory)\n"
            "def add(self):\n    if len(self) == self.capacity:\n        self.memory.pop(0)",
            60,
        ),
        ("if len(memory) > budget(machine):\n    memory.pop(0)", UNKNOWN),
    ],
)
def test_a_limit_is_read_however_it_is_written(text, expected):
    assert capacities(text) == {expected}


@pytest.mark.parametrize(
    "text",
    [
        "if len(memory) > size:\n    train(memory)",
        "if len(memory) < size:\n    print('warming up')",
        "while len(memory) < size:\n    memory.append(x)",
        "recent = memory[-size:]",
        "if len(labels) > size:\n    memory.pop()",
        "if len(memory) > 2:\n    memory.pop(0)",
        "if succeeded:\n    memory.pop(key)",
        "for step in steps:\n    if step % 100 == 0:\n        memory.pop(0)",
        "for e in episodes:\n    for s in steps:\n        memory.append(s)\n"
        "    if len(memory) > size:\n        memory.pop(0)",
        "memory.extend(batch)\nif len(memory) > size:\n    memory.pop(0)",
        "for step in steps:\n    if step > 5:\n        memory.append(x)",
    ],
)
def test_these_are_no_limits(text):
    assert capacities(text) == set()


@pytest.mark.parametrize(
    ("text", "is_read", "is_joined"),
    [
        ("memory.append(x)\nprint(len(memory), memory[-1])", False, False),
        ("self.memory['loss'].append(x)\nself.memory['step'] = 1", False, False),
        ("memory.append(x)\ntrain(memory[i])", True, False),
        ("def load():\n    return memory", True, False),
        ("def fit():\n    return memory\npath = fit()\nprint(path[-1])", False, False),
        ("def load():\n    return memory\nrows = load()\ntrain(rows)", True, False),
        ("def load():\n    return memory\nmemory = load()\ntrain(load())", True, False),
        ("rows = np.stack(memory)", True, True),
    ],
)
def test_whether_a_container_is_ever_read(text, is_read, is_joined):
    found = containers.find_uses(SourceFile("job.py", text), "memory")
    assert (bool(found.reads), bool(found.concatenations)) == (is_read, is_joined)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("import numpy as np\nnp.seterr()\nfor n in sizes:\n    memory = np.ones(n)", True),
        ("def load(n):\n    return read(n)\nfor n in sizes:\n    memory = load(n)", True),
        ("memory = join(memory, x)", False),
        ("longer = join(memory, x)\nmemory = longer", False),
        ("def longer():\n    return join(memory, x)\nmemory = longer()", False),
        ("def add(old):\n    memory = join(old, x)", False),
        ("rows.append(x)\nmemory = stack(rows)", False),
        ("memory = empty(0)\nmemory.resize(n)", False),
    ],
)
def test_whether_an_array_owes_anything_to_its_last_value(text, expected):
    file = SourceFile("job.py", text)
    assert containers.is_reassigned_independently(file, "memory", "add") is expected


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ('history["loss"].append(v)', True),
        ("self.history['train']['loss'] += [v]", True),
        ('history["loss"][step] = v', True),
        ('history.setdefault("loss", []).append(v)', True),
        ('history["train"].update(loss=v)', True),
        ('history.append({"loss": v})', True),
        ('history["val_loss"].append(v)', False),
        ('history["acc"].append(loss)', False),
        ('history["acc"].append(logs["loss"])', False),
        ('history["acc"].append(score(loss=v))  # not the "loss"', False),
    ],
)
def test_a_store_in_a_dicts_entry_must_have_that_very_key(statement, expected):
    file = SourceFile("job.py", statement + "\n")
    assert bool(containers.lines_storing_under(file, "history", "loss")) is expected
