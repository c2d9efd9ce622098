"""Secrets that look harmless: short numbers under secret-like names, and names made of tokens."""

import json
import random
import shlex
import string
import sys

import pytest
from sharing import bundled, entries, everything_in, leaking, saved, tfleak
from support import script, watch

from tfleak.bundle.redaction import Redactor
from tfleak.bundle.secret_detection import looks_random
from tfleak.recording import events as e
from tfleak.recording import secrets

# In each, § stands for the secret.
ARGUMENTS = [
    "--password §",
    "--password=§",
    "--db-pass § §",
    "--dbpwd §",
    "--apiKey §",
    "--wandbkey=§",
    "--db.password §",
    "-pin §",
    "-p §",
    "-p§",
    "--otp=§,§",
    "--account-number §",
    "pin=§",
    "+auth.token=§",
    "--set pin=§",
    "--set lr=1,pin=§",
    "pin: §",
    "--set db.password §",
    "config set password §",
]
STATEMENTS = [
    "fetch(password=§)",
    "fetch(user, pin = §, retries=3)",
    "fetch(pin='§')",
    "fetch(token=§)",
    "fetch(key=§)",
    "fetch(key=str(-§))",
    "if pin in (7, §): pass",
    "fetch(api_key=int('§'))",
    "fetch(auth=(1, §))",
    "fetch(**{'pin': §})",
    "password=§, retries=3)",
    "self.db_password = Secret(§)",
    "PIN: int = §",
    "pin, user = §, 7",
    "user, pin = 7, §",
    "config['otp'] = §",
    "if pin == §: kept.append(x)",
    "if § != self.pin: kept.append(x)",
    "if (passcode := §) in seen: pass",
    "def login(user, pin=§): return load()",
    "client.set_password(§)",
    "os.environ.get('DB_PIN', '§')",
    "parser.add_argument('--pin', type=int, default=§)",
    "pins[§].append(x)",
    "logs.pin_§.append(x)",
]


def redactor(**launch):
    return Redactor({None: leaking(**launch).launch})


def shared_command(line):
    words = shlex.split(line)
    return shlex.join(redactor(command=words).command(words, None))


def shared_line(line):
    return redactor().source(line, e.Frame("a.py", 1, "f", line))


@pytest.mark.parametrize("arguments", ARGUMENTS)
@pytest.mark.parametrize("in_a_shell", [False, True])
def test_a_number_under_a_secret_like_option_is_hidden(arguments, in_a_shell):
    line = f"python a.py {arguments.replace('§', '4821')} --batch-size 32"
    shared = shared_command(f"bash -c {shlex.quote(line)}" if in_a_shell else line)
    assert "4821" not in shared and "--batch-size 32" in shared
    assert shared_command(shared) == shared


@pytest.mark.parametrize("statement", STATEMENTS)
def test_a_number_under_a_secret_like_name_in_code_is_hidden(statement):
    shared = shared_line(statement.replace("§", "4821"))
    assert "4821" not in shared and ("retries=3" in shared) == ("retries=3" in statement)
    assert shared_line(shared) == shared


def test_an_everyday_word_is_hidden_when_it_is_a_password():
    assert shared_command("python a.py --password adam") == "python a.py --password ..."
    assert shared_line("f(password='adam', opt='adam')") == "f(password='...', opt='adam')"


@pytest.mark.parametrize(
    "line",
    [
        "python a.py --batch-size 32 --max-tokens 512 --pin-memory 1 --key-dim 64 --seed 4821",
        "python check_password.py 512",
        "python a.py max_tokens=512 --pad-token-id 50256 --num-passes 300 --shape 1x224x224x3",
        "torchrun --use-auth train_20240115.py --use-token true --keypoints 17",
    ],
)
def test_an_ordinary_command_stays(line):
    assert shared_command(line) == line


@pytest.mark.parametrize(
    "line",
    [
        "kept.append(load(max_tokens=512, pin_memory=1, key_dim=128, eos_token=50256))",
        "cache[key] = np.ones(30_000)",
        "cache[user_key] = embed(input_token, 768)",
        "key = tf.zeros([64, 512])",
        "for token in range(5000): tokens.append(np.ones(1024))",
        "best = sorted(rows, key=lambda row: row[100])[:500]",
        "out = forward_pass(x, 4096)",
        "net = EfficientNetV2B0(conv5_block3_3x3, x1y1x2y2, Seq2SeqLSTM, resnext101_32x8d)",
        "grads = Conv2DBackpropFilter(dense_1234, zwischenspeicher, qkv_proj, 1281167)",
    ],
)
def test_ordinary_code_stays(line):
    assert shared_line(line) == line


def test_a_variable_that_only_sounds_secret_hides_nothing():
    environment = {"SORT_KEY": "reward", "DB_PASSWORD": "root", "PWD": "/acme", "MAX_TOKEN": "4096"}
    hider = redactor(secret_checksums=secrets.in_environment(environment))
    assert hider.expression("acme.root.rewards_4096", None) == "acme.root.rewards_4096"


def test_a_message_whose_first_word_is_no_exception_is_dropped():
    messages = ["hunter: no such user", "KeyError: 'hunter'", "StopIteration: hunter"]
    assert [redactor().message(text, None) for text in messages] == [
        "...",
        "KeyError",
        "StopIteration",
    ]


def events_named_after(name):
    """Return events that have this name in every place where a job can choose one."""
    frame = e.Frame(f"/project/{name}/{name}.py", 3, name, f"{name}.append(x)")
    reference = e.Reference(f'logs.{name}["{name}"]', "global", name, name)
    arguments = [e.Argument(f'{name}["{name}"]', "object", 9, [name])]
    return [
        e.Line(900, [frame]),
        e.Keeper(901, reference, name, 1, item_type=name, payload_type=name, libraries=[name]),
        e.Activity(902, "trace", [frame], name),
        e.Traces(902, name, frame, arguments=arguments),
        e.Stage(903, e.Call([frame], name, name, name)),
        e.Node(904, 903, name, [], [], size_argument=name),
        e.Peak("host", 3, [e.Part(1 << 30, "weights", 1, name, f"{name}/MatMul")], []),
        e.Stalled(0, [e.Thread(name, [frame]), e.Thread(f"Thread-1 ({name})", [])], []),
        e.Loop(905, "loop", frame, resets=[name]),
        e.Phase(906, "loop", frame, name),
        e.StepLabel(name),
        e.Deleted(name, frame, []),
        e.Reserve(907, name),
        e.Note("It failed.", f"{name}Error: {name}"),
        e.Exit(name),
    ]


@pytest.mark.parametrize("seed", range(12))
def test_no_name_that_is_made_of_a_secret_is_shared(tmp_path, seed):
    chance = random.Random(seed)

    def made_up(alphabet, shortest, longest):
        return "".join(chance.choices(alphabet, k=chance.randint(shortest, longest)))

    def pronounceable():
        syllables = (chance.choice("bdlmnrst") + chance.choice("aeio") for _ in range(5))
        return "".join(syllables)

    in_environment = chance.choice(["-", "_", ".", "@"]).join([pronounceable(), pronounceable()])
    in_command, pin = pronounceable(), made_up("123456789", 5, 5)
    in_a_file = made_up(string.ascii_letters + string.digits, 32, 48)
    variable = chance.choice(["API_TOKEN", "DB_PASSWORD", "AWS_SECRET_ACCESS_KEY", "wandbApiKey"])
    recording = leaking(
        source=chance.choice(STATEMENTS).replace("§", pin),
        command=[
            "python",
            "a.py",
            *shlex.split(chance.choice(ARGUMENTS[:8]).replace("§", in_command)),
        ],
        secret_checksums=secrets.in_environment({variable: in_environment}),
    )
    for secret in (in_environment, in_command, in_a_file):
        form = chance.choice(["{}", "{}_log", "Log{}", "x{}y"])
        changed = chance.choice([secret, secret.upper(), secret.replace("-", "_")])
        recording.agents[0].events += events_named_after(form.format(changed))

    run = saved(recording, tmp_path / "run")
    path = bundled(run)
    shared = everything_in(path) + tfleak("report", run, "--format", "text").stdout
    assert "<name-1>" in shared and '"secret_checksums":[[' not in shared.replace(" ", "")
    for part in (in_environment[:10], in_environment[-10:], in_command, in_a_file[:8]):
        assert part.lower() not in shared.lower()
    assert pin not in json.loads(entries(path)["report.json"])["findings"][0]["source"]


@pytest.mark.parametrize(
    ("alphabet", "length", "least_share"),
    [
        (string.ascii_letters + string.digits, 16, 0.85),
        (string.ascii_letters + string.digits + "_-", 32, 0.98),
        ("0123456789abcdef", 32, 0.98),
        (string.ascii_lowercase, 32, 0.9),
    ],
)
def test_a_token_from_no_known_source_is_recognised_by_its_letters(alphabet, length, least_share):
    chance = random.Random(length)
    made_up = ["".join(chance.choices(alphabet, k=length)) for _ in range(1000)]
    assert sum(map(looks_random, made_up)) >= least_share * len(made_up)


JOB = """
import os, sys, time

Log = type(os.environ["SERVICE_TOKEN"].title(), (), {})
logs, name = Log(), sys.argv[2] + "_entries"
setattr(logs, name, [])

def fetch(**options):
    return bytearray(b"x" * 500_000)

for step in range(100):
    getattr(logs, name).append(fetch(pin=7319, max_tokens=512))
    time.sleep(0.01)
"""


def test_a_real_jobs_secrets_are_in_no_shared_file(tmp_path):
    job = script(tmp_path, JOB)
    arguments = ["--python", sys.executable, job, "--password", "opensesame"]
    run = watch(tmp_path, *arguments, env={"SERVICE_TOKEN": "marmalade"})
    assert run.first["kept_by"].startswith("logs.<name-")
    folder = run.folder
    recorded = "".join(path.read_text() for path in folder.glob("recording/agent*.jsonl"))
    assert "Marmalade" in recorded and "opensesame" in recorded
    # The bundle is made without the job's environment.
    shared = everything_in(bundled(folder))
    shared += "".join(path.read_text() for path in folder.glob("report.*"))
    assert "fetch(pin=..., max_tokens=512)" in shared
    assert "marmalade" not in shared.lower() and "opensesame" not in shared
