"""Proposes patches for a recording without running anything.

python tests/patching.py RUN_FOLDER...      prints each finding's candidates as diffs
"""

import difflib
import sys
from pathlib import Path

from tfleak.analysis import Analysis
from tfleak.patches.candidate import Candidate, Problem
from tfleak.patches.program import Program
from tfleak.patches.propose import propose
from tfleak.recording.events.raw import SourceText
from tfleak.recording.reader import read_recording
from tfleak.resolve.pipeline import resolve


def problems(folder):
    """Return a Problem for each finding in a recording's folder, with the source that it copied."""
    recording = read_recording(str(folder))
    texts = {copy.file: copy.text for copy in recording.all(SourceText)}
    texts = {path: text for path, text in texts.items() if "site-packages" not in path}
    program = Program(recording.launch.directory, texts)
    analysis = Analysis(resolve(recording))
    return [Problem(finding, analysis, program) for finding in analysis.report.findings]


def changed_lines(candidate, program):
    """Return the lines that a candidate removes and adds, each with its - or + sign."""
    lines = []
    for path, text in candidate.texts.items():
        diff = difflib.unified_diff(program.texts[path].splitlines(), text.splitlines(), n=0)
        lines += [line for line in list(diff)[2:] if not line.startswith("@@")]
    return lines


def main(*folders):
    for folder in folders:
        for problem in problems(Path(folder, "recording")):
            print(f"== {folder}: {problem.finding.kind} at line {problem.finding.line}")
            for proposal in propose(problem):
                if isinstance(proposal, Candidate):
                    safety = "Risk" if proposal.risk else "Argument"
                    print(f"{proposal.summary}\n{safety}: {proposal.risk or proposal.argument}")
                    print(*changed_lines(proposal, problem.program), sep="\n")
                else:
                    print(f"No candidate: {proposal.reason}")


if __name__ == "__main__":
    main(*sys.argv[1:])
