"""Experiments that start jobs to answer a question. Each serves the command of the same name.

rerun          starts one job and analyses it. Every experiment's reruns go through this.
compare        matches the findings and holders of two reports
verify         reruns a job with each change that `candidates` chooses
forecast       watches a job until its forecast settles; `batch_search` tries other batch sizes
doctor         watches a tiny job, to see what can be measured
repro/         writes and checks a standalone script with a recording's finding
scenarios/     runs the example scripts, and summarizes what they show
"""
