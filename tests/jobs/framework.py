"""Jobs of a few lines that hand a configuration to a framework."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "site-packages"))

from framekit import runner

# These are planted secrets, which must reach no shared file.
CREDENTIALS = {"api_token": "tok-Zq81mXw4", "account": 73519, "bucket": "globex-tiles"}


def cached():
    runner.run_experiment({"data": {"cache": True, **CREDENTIALS}, "steps": 150})


def shuffled():
    runner.run_experiment({"data": {"mix": 1000}, "steps": 100})


def exported():
    runner.run_experiment({"data": {}, "steps": 100, "export_batches": True})


def streamed():
    runner.run_experiment({"data": {}, "steps": 100})


def prepared():
    task = runner.Task()
    task.prepare(0.0)
    task.score()
    for scale in range(30):
        task.prepare(float(scale))
        task.score()


def scheduled():
    runner.run_schedule({"epochs": 30, "refresh_each_epoch": True})


globals()[sys.argv[1]]()
