"""Handles one run, from starting the job to writing its report.

commands.py  turns what the user typed into the job's command
folders.py   chooses and finds a run's folder
run.py       `record` runs a job under the agent and the supervisor
preload.py   checks that the ledger loads
changes.py   prepares the changes of `--try`
attach.py    `record` watches a running job, and injection.py puts the agent into it
metrics/     publishes its figures to Prometheus and TensorBoard
reports.py   reads a recording, and makes and saves its report
bundles.py   packs a run into a zip that is safe to share
errors.py    `Misuse`, whose message is shown to the user
"""
