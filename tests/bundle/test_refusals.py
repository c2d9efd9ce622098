"""A bundle may be damaged, or made to do harm."""

import io
import json
import random
import stat
import struct
import tempfile
import zipfile

import pytest
from sharing import bundled, entries, leaking, saved, tfleak
from support import ROOT

AGENT = "recording/agent-1.jsonl"


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return entries(bundled(saved(leaking(), tmp_path_factory.mktemp("good") / "run")))


def zipped(files, method=zipfile.ZIP_DEFLATED):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def link(name):
    entry = zipfile.ZipInfo(name)
    entry.external_attr = (stat.S_IFLNK | 0o777) << 16
    return entry


def last_header(data, offset, layout, value):
    data = bytearray(data)
    struct.pack_into(layout, data, data.rindex(b"PK\x01\x02") + offset, value)
    return bytes(data)


def adding(name, content=b""):
    return lambda good: zipped({**good, name: content})


def ending(line):
    return lambda good: zipped({**good, AGENT: good[AGENT] + line})


def without(name):
    return lambda good: zipped({key: data for key, data in good.items() if key != name})


BAD = {
    "empty": (lambda good: b"", "is not a folder or a bundle"),
    "text": (lambda good: b"print(1)", "is not a folder or a bundle"),
    "cut short": (lambda good: zipped(good)[:5000], "cut short"),
    "flipped": (lambda good: zipped(good, 0).replace(b'"rss":3', b'"rss":4', 1), "checksum"),
    "large": (lambda good: bytes(25_000_001), "too large"),
    "bomb": (adding("recording/agent-9.jsonl", b"\n" * 30_000_000), "too large"),
    "says it is large": (lambda good: last_header(zipped(good), 24, "<I", 1 << 31), "too large"),
    "says it is small": (lambda good: last_header(zipped(good), 24, "<I", 10), "checksum"),
    "many": (lambda good: zipped({f"{n}": b"" for n in range(6000)}), "too many entries"),
    "climbs": (adding("recording/../../x.jsonl"), "leads out"),
    "climbs on Windows": (adding("..\\x"), "leads out"),
    "absolute": (adding("/recording/x.jsonl"), "leads out"),
    "link": (adding(link("recording/x.jsonl"), b"../x"), "is a link"),
    "encrypted": (lambda good: last_header(zipped(good), 8, "<H", 1), "encrypted"),
    "bzip2": (lambda good: zipped(good, zipfile.ZIP_BZIP2), "another method"),
    "some other zip": (without("manifest.json"), "not a tfleak bundle"),
    "incomplete": (without(AGENT), "is missing"),
    "no recording": (
        lambda good: zipped({"manifest.json": '{"format":1,"files":[]}'}),
        "no recording",
    ),
    "deep manifest": (adding("manifest.json", b"[" * 100_000), "not JSON"),
    "odd manifest": (adding("manifest.json", b'{"format": "1"}'), "gives no format"),
    "newer": (adding("manifest.json", b'{"format": 2}'), "Upgrade tfleak"),
    "newer recording": (adding(AGENT, b'{"event":"Opened","format":99}\n'), "Upgrade tfleak"),
    "empty stream": (adding(AGENT), "line 1 of"),
    "no start": (adding(AGENT, b'{"event":"Exit"}\n'), "out of place"),
    "garbage": (ending(b"\xff\x00\n"), "not a valid event"),
    "torn": (ending(b'{"event":"Exit"}'), "cut short"),
    "wrong type": (ending(b'{"event":"Sample","time":"soon"}\n'), "not a valid event"),
    "not a number": (ending(b'{"event":"Sample","time":NaN}\n'), "not a valid event"),
    "vast": (ending(b'{"event":"Sample","time":9,"rss":1%s}\n' % (b"0" * 400)), "damaged"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_bundle_is_refused_and_leaves_nothing(good, tmp_path, monkeypatch, name):
    make, words = BAD[name]
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    path = tmp_path / "bad.zip"
    path.write_bytes(make(good))
    refused = tfleak("report", path)
    assert refused.exit_code == 2 and not refused.stdout
    assert refused.stderr.startswith(f"tfleak: {path} ") and words in refused.stderr
    assert sorted(entry.name for entry in tmp_path.rglob("*")) == ["bad.zip", "temporary"]


def test_a_newer_bundle_is_refused_when_unzipped_too(good, tmp_path):
    zipfile.ZipFile(io.BytesIO(BAD["newer"][0](good))).extractall(tmp_path)
    assert "Upgrade tfleak" in tfleak("report", tmp_path).stderr


def test_what_a_later_release_adds_is_passed_over(good, tmp_path):
    more = {**good, "more.bin": b"?", AGENT: good[AGENT] + b'{"event":"Later"}\n'}
    (tmp_path / "later.zip").write_bytes(zipped(more))
    assert "LEAK" in tfleak("report", tmp_path / "later.zip").stdout


def test_no_flipped_byte_gives_a_traceback(good, tmp_path):
    chance, whole = random.Random(0), zipped(good)
    for _ in range(150):
        data = bytearray(whole)
        data[chance.choice([chance.randrange(60), -chance.randrange(1, 700)])] = chance.randrange(
            256
        )
        (tmp_path / "bad.zip").write_bytes(data)
        assert tfleak("report", tmp_path / "bad.zip").exit_code in (0, 2)


def test_no_well_typed_nonsense_gives_a_traceback(tmp_path):
    chance, files = random.Random(0), entries(ROOT / "tests" / "bundle" / "format-1.zip")
    odd = {
        int: [0, -1, 1, 2, 1 << 62],
        float: [0.0, -1.0, 1e18],
        str: ["", "\ud800[/x]"],
        list: [[]],
    }
    for _ in range(25):
        events = [json.loads(line) for line in files[AGENT].splitlines()]
        for event in chance.sample(events[1:], 20):
            name = chance.choice(list(event))
            event[name] = chance.choice(odd.get(type(event[name]), [event[name]]))
        lines = "".join(json.dumps(event) + "\n" for event in events)
        (tmp_path / "bad.zip").write_bytes(zipped({**files, AGENT: lines}))
        form = chance.choice(["terminal", "markdown", "json"])
        assert tfleak("report", tmp_path / "bad.zip", "--format", form).exit_code in (0, 2)
