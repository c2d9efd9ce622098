"""Turns a recording into a `Report`. It does no I/O, reads no clock and imports no TensorFlow.

    recording -> model -> accounts -> rules -> arbiter -> findings -> Diagnosis -> Report

Code outside this package uses only the names below, which an import contract checks. `Analysis` is
the way in, and the other classes are those that it takes or returns.
"""

from tfleak.analysis.diagnose import Analysis, Evidence
from tfleak.analysis.diagnosis import Diagnosis
from tfleak.analysis.forecast.alarm import find_alarm
from tfleak.analysis.forecast.batch import BatchSizing
from tfleak.analysis.model.activities import RepeatedCall
from tfleak.analysis.model.attached import keep_only_the_block
from tfleak.analysis.model.process import Process
from tfleak.analysis.model.stages import StageUsage
from tfleak.analysis.patch_outcome import describe_effect, describe_patch_trial
from tfleak.analysis.policy import DEFAULT as DEFAULT_POLICY
from tfleak.analysis.policy import Policy
from tfleak.analysis.sections.ranks import report_for_ranks, report_for_run
from tfleak.analysis.trend import fit as fit_trend
from tfleak.analysis.trials import describe as describe_trial

__all__ = [
    "DEFAULT_POLICY",
    "Analysis",
    "BatchSizing",
    "Diagnosis",
    "Evidence",
    "Policy",
    "Process",
    "RepeatedCall",
    "StageUsage",
    "describe_effect",
    "describe_patch_trial",
    "describe_trial",
    "find_alarm",
    "fit_trend",
    "keep_only_the_block",
    "report_for_ranks",
    "report_for_run",
]
