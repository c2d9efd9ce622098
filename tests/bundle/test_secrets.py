import ast
import random
import shlex
import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sharing import bundled, everything_in, leaking, saved

from tfleak.bundle import arguments, source_lines
from tfleak.recording import events as e
from tfleak.resolve.call_sites import frame_at
from tfleak.source.index import SourceFile

# In each, § stands for the secret.
ARGUMENTS = [
    "§",
    "--dbpwd §",
    "--wandbkey=§",
    "--batch-size 32 --seed=§",
    "--db.password -x§",
    "--password 'my § pass'",
    "--password §=1",
    "-p§",
    "-u me:§",
    "-secret §",
    "§==",
    "DB=§",
    "+logger.entity=§ 'tags=[a,§]' ~x=§",
    "--env=HF_TOKEN=§",
    "--set lr=1,token=§",
    "-H 'Authorization: Bearer §'",
    """--config '{"lr": 1, "who": "§"}'""",
    "--db postgres://me:§@db/x",
    "https://example.org/§/x.py",
    "--data /mnt/§/train.csv gs://§/train",
    "--host §.sh",
    "--kernel python §",
    "-m §",
    "-c §",
]
COMMANDS = [
    *(f"python train.py {argument}" for argument in ARGUMENTS),
    *(f"bash -lc {shlex.quote(f'cd /§ && python train.py {argument}')}" for argument in ARGUMENTS),
    "env KEY=§ mpirun -x A=§ python -m pkg.train §",
    "./train.py --host §.sh",
    "python - §",
    "python -c 'login(token=§)'",
    """python -c "login('§')" §""",
    "bash -c '§ | tool; echo §>x; login § train.py'",
    """bash -c 'sh -c "tool --key \\"a §\\""'""",
    """bash -c 'tool "§'""",
    "ssh node 'tool --key § train.py'",
    "'worker: --key §'",
]
STATEMENTS = [
    'use(os.environ.get("db_password", "§"))',
    'key = os.getenv("KEY") or "§"',
    'os.environ["X"] = "§"',
    "connect('§', user='§')",
    'fetch(headers={"x-who": "§"}, auth=("me", "§"))',
    'parser.add_argument("--who", default="§")',
    'use(b"§", rb"§\\"", u"§", """§""", \'\'\'a"§\'\'\')',
    'use("a\\"§", "\\\\", "§", "#§", "\'", "§")',
    'use("a""§" "§""")',
    'TFRecordDataset(f"https://me:§@{host}/{{§}}")',
    "use(f\"{get('§')}\")",
    'use(["§"], x in["§"], {"§"}, {"a", "§"}, x[1, "§"])',
    'if word == "§": use(1)',
    "use(x)  # it's §",
    'use("""§\n§ = §(§)\n§""".format(x), "§")',
    "use(f'''a\n§: {load()}\n# §\n§''', '''§\n§''')",
    'use("§\\\n§\\\n§", "§")',
    '# """\nuse("\'\'\'", """\n§\n""")',
    "use(" + "x, " * 62 + '"§ § §")',
]


def command(line):
    return shlex.join(arguments.redact_command(shlex.split(line), lambda path: path))


def code(line):
    return source_lines.without_values(source_lines.redact_line(line, lambda text: text))


def quoted(folder, name, statement):
    """Return the Frame of each of a statement's lines, as a resolved recording has it."""
    ast.parse(statement)
    file = SourceFile(str(folder / f"{name}.py"), statement + "\n")
    return [frame_at(file, line, "f") for line in range(1, statement.count("\n") + 2)]


@pytest.mark.parametrize("line", COMMANDS)
def test_an_argument_is_hidden_whatever_it_is_called(line):
    hidden = command(line.replace("§", "hunter"))
    assert "hunter" not in hidden and len(shlex.split(hidden)) == len(shlex.split(line))
    assert command(hidden) == hidden


@pytest.mark.parametrize(
    "line",
    [
        "python train.py --max-tokens 512 --lr=3e-4 --decay 0.00001 --shuffle 1000000 --no-auth",
        "python -u train.py --buffer 1048576 --limit 1.5GiB --size 224x224 --shape 64,224,224,3",
        "python -m pkg.train --dtype bfloat16 --policy mixed_float16 --device /GPU:0 --split train",
        "python 'my job' -batch_size 32 -j4 -v --batchSize=8 --model resnet50 --cache true",
        "python train.py model.depth=50 +trainer.amp=False --set lr=0.1 --data data/train.csv",
        "env OMP_NUM_THREADS=2 python -m pkg --seed 12345",
        "torchrun --standalone jobs/train.py --clip -1.5",
        "bash -c 'python prepare.py && python train.py --epochs 3'",
    ],
)
def test_what_is_plainly_harmless_stays_in_a_command(line):
    assert command(line) == shlex.join(shlex.split(line))


@pytest.mark.parametrize(
    "value",
    ["482193", "004821", "4111111111111111", "4111 1111 1111", "555-0142", "192.0.2.7", "test123"],
)
def test_a_number_that_is_no_quantity_is_hidden(value):
    assert command(f"python a.py --x '{value}'") == "python a.py --x ..."
    assert code(f"use('{value}')") == "use('...')"


@pytest.mark.parametrize(
    ("line", "shared"),
    [
        ('os.environ.get("db_password", "hunter")  # mine', 'os.environ.get("...", "...")'),
        ('os.environ["HF_TOKEN"] = "hunter"', 'os.environ["HF_TOKEN"] = "..."'),
        ('kept.append({"who": b"hunter"})', 'kept.append({"who": b"..."})'),
        ('tokens["x7k2q9"], notes["Jo Bloggs"]', 'tokens["..."], notes["..."]'),
        ('load("/data/train")', 'load("...")'),
        ("use(4111111111111111, 0xDEADBEEFCAFE, 1281167)", "use(..., ..., 1281167)"),
        ('rows.append(query("""hunter', 'rows.append(query("""..."""'),
        ('use(f"{get("hunter")}", 1)', 'use(f"..." ...'),
        # From a recording that does not say which lines begin in a string.
        ('hunter""".format(x), "a")', "..."),
        ('hunter", "a")', "..."),
    ],
)
def test_a_line_keeps_its_structure(line, shared):
    assert code(line) == shared == code(shared)


@pytest.mark.parametrize(
    "line",
    [
        'history["loss"].append(logs["val_top5"]["episode_return"])',
        'kept.append({"reward": r, "next state": b"x" * size, "sep": "\\n"})',
        'model.compile("adam", "sparse_categorical_crossentropy", ["accuracy"])',
        'TFRecordDataset(files, "GZIP").apply(prefetch_to_device("/gpu:0"))',
        "data = data.map(lambda token: table[token]).shuffle(1_281_167).take(10_000_000_000)",
        'x = tf.zeros([64, 224, 224, 3], "float32") @ tf.constant(0.5) & 0xFF',
        "x = np.array([load(name) for name in names])",
        "w = tf.Variable(tf.zeros([3, 4]), shape=[3, 4]) + np.array(rows[0][1])",
    ],
)
def test_ordinary_code_stays(line):
    assert code(line) == line


@pytest.mark.parametrize(
    "line",
    [
        "x = tf.constant([[7731, 2], [3, 4]], tf.int32)",
        "x = tf.constant(value=[7731])",
        "x = tf.constant((7731, 2))",
        'x = np.array(["7731", "b"])',
        'from_tensor_slices({"age": [1, 2], "pay": [7731, 3]})',
        "from_tensor_slices(([1, 2], [7731, 3]))",
        "x = tf.constant([1, 2, 7731, 4",
        "kept.append([0.7731, 0.5] * 1000)",
    ],
)
def test_the_values_of_a_tensor_are_dropped(line):
    assert "7731" not in code(line)


@pytest.mark.parametrize("seed", range(8))
def test_no_secret_in_any_place_reaches_a_bundle(tmp_path, seed):
    chance, planted = random.Random(seed), []
    alphabets = [string.ascii_lowercase, string.ascii_letters + string.digits, "0123456789abcdef"]

    def plant(template):
        letters = chance.choice([*alphabets, "123456789", string.ascii_letters + "_-+"])
        planted.append("".join(chance.choices(letters, k=chance.randrange(8, 40))))
        return template.replace("§", planted[-1])

    given = " ".join(map(plant, chance.sample(ARGUMENTS, 12)))
    line = f"bash -c {shlex.quote(f'python a.py {given}')}" if seed % 2 else f"python a.py {given}"
    recording = leaking(command=shlex.split(line), environment={"MALLOC_CONF": plant("a:§")})
    for number, statement in enumerate(STATEMENTS):
        recording.agents[0].events += [
            e.Line(100 + number, quoted(tmp_path, number, plant(statement))),
            e.Note("It failed.", plant(chance.choice(["KeyError: '§'", "no § here"]))),
        ]
    text = everything_in(bundled(saved(recording, tmp_path / "run")))
    assert "os.getenv(" in text and not [secret for secret in planted if secret[:8] in text]


@settings(derandomize=True)
@given(st.lists(st.sampled_from([*"\"'\\ =:,([{#@/-.0\n", "--key", "f", "a1", "np.array("])))
def test_no_text_makes_it_fail(pieces):
    text = "".join(pieces)
    assert len(arguments.redact_command([text, "bash", "-c", text, text], str)) == 5
    assert isinstance(code(text), str)
