"""The manual's commands give the answers that it quotes, and its links and examples work."""

import os
import re
import shutil
import sys

import pytest
from support import ROOT, run, slow
from transcripts import HEADLINE, PAGES, quoted, replayed

PLACE = re.compile(r"^(?:[\w/]+\.py:\d+|cell \d+, line \d+)(?=  )", re.MULTILINE)
OUTCOME = re.compile(r"\b(?:SAFE|UNSAFE|FIXED|(?:NOT )?REPRODUCED|above the 8 GiB)\b")
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FAILING = ("pytest", "segment.py", "evaluate.py")  # as those pages mean to show
SLOW_PAGES = {"README.md", "forecast.md", "gpu.md", "install.md", "servers.md", "walkthrough.md"}


def pages_with_commands():
    pages = [page for page in PAGES if quoted(page)]
    return [slow(page) if page.name in SLOW_PAGES else page for page in pages]


def gist(output):
    """What does not depend on the machine."""
    return (
        HEADLINE.findall(output),
        PLACE.findall(output)[:1],
        OUTCOME.findall(" ".join(output.split())),
    )


@pytest.mark.tensorflow
@pytest.mark.parametrize("page", pages_with_commands(), ids=lambda page: page.name)
def test_the_commands_give_the_quoted_answers(page, tmp_path):
    for said, did in zip(quoted(page), replayed(page, tmp_path / "examples"), strict=True):
        assert did.exit_code == any(word in did.command for word in FAILING), did.output
        assert gist(did.output) == gist(said.output), did.output
        assert bool(did.output) == bool(said.output)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = FENCED.sub("", page.read_text())
    for path, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_leads_to_every_page():
    linked = re.findall(r"]\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text())
    assert set(linked) == {page.name for page in ROOT.glob("docs/*.md")}


def test_a_rule_takes_one_file_and_one_test(tmp_path):
    blocks = FENCED.findall((ROOT / "docs/contributing.md").read_text())
    rule, test = (text for language, text in blocks if language == "python")
    shutil.copytree(ROOT / "tfleak", tmp_path / "tfleak")
    (tmp_path / "test_rule.py").write_text(test)
    path = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT / 'tests'}"}
    command = [sys.executable, "-c", "import test_rule; test_rule.test_figures_that_stay_open()"]
    assert "AssertionError" in run(command, env=path, cwd=tmp_path).stderr
    (tmp_path / "tfleak/analysis/rules/python/open_figures.py").write_text(rule)
    done = run(command, env=path, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
