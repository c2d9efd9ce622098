"""Decides which faults a job has. Every finding is selected here.

`judge` turns the accounts of one memory space into groups, each with one cause and a verdict.
`select` then looks at all the spaces together, and at the moments when memory ran out.
`contradictions` has the checks by which both drop what the measurements rule out.
`peaks` adds the large peaks that none of those faults explains.
"""

from tfleak.analysis.arbiter.group import Group
from tfleak.analysis.arbiter.judgement import Judgement, judge
from tfleak.analysis.arbiter.selection import Candidate, Location, locate, select, threat

__all__ = ["Candidate", "Group", "Judgement", "Location", "judge", "locate", "select", "threat"]
