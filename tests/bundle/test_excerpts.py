"""The lines around a finding: what report.html may quote, and what a bundle may not."""

import textwrap

import pytest
from sharing import bundled, everything_in, leaking, saved, tfleak

from tfleak.agent.python import files
from tfleak.recording import secrets
from tfleak.recording.events.raw import LoadedCode, SourceText
from tfleak.session import reports

FILE = "/project/train.py"
LEAK = "kept.append(batch)"


def run_with(tmp_path, before, after="", facts=(), **launch):
    """Save a run whose script has these lines around line 20, which leaks."""
    above = textwrap.dedent(before).strip("\n").split("\n")
    lines = [*["far_away()"] * (19 - len(above)), *above, LEAK, textwrap.dedent(after).strip("\n")]
    recording = leaking(**launch)
    recording.agents[0].events += [SourceText(FILE, "\n".join(lines) + "\n"), *facts]
    return saved(recording, tmp_path / "run")


def excerpt(run, **options):
    [finding] = reports.shareable(run, **options).findings
    return {row.line: " " * row.indent + row.source for row in finding.excerpt}


def test_three_lines_on_each_side_are_quoted_without_comments_and_strings(tmp_path):
    before = """
        fourth_before()
        for step in range(100):  # for Acme
            batch = load("/data/acme",
                         size=32)
    """
    run = run_with(tmp_path, before, "# Acme again\nlogin(pin=4821)\nthird()\nfourth_after()")
    assert excerpt(run) == {
        17: "for step in range(100):",
        18: '    batch = load("...",',
        19: "                 size=32)",
        20: LEAK,
        21: "",
        22: "login(pin=...)",
        23: "third()",
    }


SPREAD_OVER_LINES = {
    "brackets": "password = (\n    4821\n)",
    "a backslash": "pin = \\\n    4821",
    "an argument": 'os.environ.get("db_password",\n    4821)',
    "a name outside the excerpt": "api_secret = [\n1,\n2,\n3,\n4,\n4821,\n]",
    "a dict": 'settings = {"otp":  # from the bank\n    4821}',
    "a function": "def password():\n    return 4821",
    "a long string": 'KEY = """\nBEGIN\nhunter\nhunter 4821\nhunter\n"""',
    "a continued string": 'key = "one \\\nhunter"',
    "an f-string's fields": 'show(f"for {\n    name\n} hunter {\n    day} hunter: ", end)',
    "a tensor": "ages = tf.constant([\n    [4821, 7],\n    [12, 9],\n])",
    "a huge list": "codes = [\n" + "1234, " * 900 + "\n4821,\n]",
}


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("name", SPREAD_OVER_LINES)
def test_a_secret_that_is_spread_over_lines_is_not_quoted(tmp_path, name, side):
    sides = {"before": "begin()", "after": "end()", side: SPREAD_OVER_LINES[name]}
    quoted = excerpt(run_with(tmp_path, **sides))
    assert quoted[20] == LEAK and {19, 21} <= set(quoted)
    assert "4821" not in str(quoted) and "hunter" not in str(quoted)


def test_a_name_with_one_of_the_jobs_secrets_or_its_user_is_replaced(tmp_path):
    known = secrets.checksums(["opensesame"])
    run = run_with(
        tmp_path, "open_sesame = 1\nzelda_data = 2", secret_checksums=known, user="zelda"
    )
    assert "sesame" not in str(excerpt(run)) and "zelda" not in str(excerpt(run))
    assert excerpt(run)[18].endswith("= 1")


def test_only_the_page_quotes_them_and_not_in_a_bundle_or_without_source(tmp_path):
    run = run_with(tmp_path, "neighbour()")
    assert "neighbour" in tfleak("report", run, "--format", "html").stdout
    assert [path.name for path in run.glob("report.*") if "neighbour" in path.read_text()] == [
        "report.html"
    ]
    assert "neighbour" not in tfleak("report", run, "--format", "html", "--no-source").stdout
    assert excerpt(run, no_source=True) == {}
    in_bundle = everything_in(bundled(run))
    assert "neighbour" not in in_bundle and LEAK in in_bundle


def test_a_file_that_was_written_while_the_job_ran_is_not_quoted(tmp_path):
    run = run_with(tmp_path, "neighbour()", facts=[LoadedCode(FILE, [20], ["append"])])
    assert reports.shareable(run).findings[0].source == LEAK and excerpt(run) == {}


def test_a_file_of_the_same_name_in_another_folder_is_not_quoted(tmp_path):
    other = SourceText("/project/old/train.py", "other()\n" * 30)
    assert excerpt(run_with(tmp_path, "neighbour()", facts=[other]))[19] == "neighbour()"


def test_a_recording_without_copies_of_the_source_shows_its_one_line(tmp_path):
    run = saved(leaking(), tmp_path / "run")
    assert excerpt(run) == {} and LEAK in tfleak("report", run, "--format", "html").stdout


def test_a_line_that_is_cut_short_says_so(tmp_path):
    quoted = excerpt(run_with(tmp_path, "total = " + " + ".join(["part"] * 100)))
    assert quoted[19].startswith("total = part + ") and quoted[19].endswith(" ...")


@pytest.mark.parametrize(
    ("first_line", "encoding", "newline"),
    [("", "utf-8-sig", "\r\n"), ("# coding: latin-1", "latin-1", "\r")],
)
def test_the_right_lines_are_quoted_however_the_file_is_written(
    tmp_path, first_line, encoding, newline
):
    lines = [first_line, *["\f"] * 16, "if café:", "\tbegin()  # a \f b", LEAK, "end()"]
    script = tmp_path / "train.py"
    script.write_bytes(newline.join(lines).encode(encoding))
    recording = leaking()
    recording.agents[0].events.append(SourceText(FILE, "".join(files.source_lines(str(script)))))
    quoted = excerpt(saved(recording, tmp_path / "run"))
    assert quoted == {18: "if café:", 19: "    begin()", 20: LEAK, 21: "end()"}
