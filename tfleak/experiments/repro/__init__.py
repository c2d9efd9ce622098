"""Generates a standalone script that has the same finding as a recording, without the user's code.

A recording may be untrusted, so only its integers reach the script. Every name in the script comes
from this package's own tables.

    plan                   the way in: chooses a finding, and the recipe for its kind
    script                 what a recipe is given (`RecordedFinding`) and returns (`Draft`)
    recipes, pipelines     the recipes for causes outside tf.data, and inside it
    stage_writer           writes a recorded pipeline stage by stage, as a `DatasetCode`
    source_writer          writes its sources: ranges, arrays, generators and files
    measurements           the recorded sizes of stages, scaled to the script's memory budget
    elements               synthetic elements that are as large as the recorded ones
    check, signature       runs the script, and compares its finding with the job's
"""
