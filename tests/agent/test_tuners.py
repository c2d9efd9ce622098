"""The agent counts a tuner's trials. This uses a stand-in; the corpus has runs of the real ones."""

import pytest
from support import script, watch

STUDY = """\
from concurrent.futures import ThreadPoolExecutor

class Study:
    def ask(self):
        return None

    def optimize(self, func, n_trials=None, timeout=None, n_jobs=1):
        for _ in range(n_trials):
            if n_jobs == 1:
                func(self.ask())
            else:
                with ThreadPoolExecutor() as pool:
                    pool.submit(lambda: func(self.ask())).result()
"""
JOB = """\
import sys
from optuna.study.study import Study
kept = []
def objective(trial):
    kept.append(bytearray(b"x") * (8 << 20))
Study().optimize(objective, n_trials=12, n_jobs=int(sys.argv[1]))
"""


@pytest.mark.parametrize("threads", ["1", "2"])
def test_a_leak_is_given_for_each_trial(tmp_path, threads):
    script(tmp_path, STUDY, "site-packages/optuna/study/study.py")
    script(tmp_path, "", "site-packages/optuna/__init__.py")
    script(tmp_path, JOB)
    env = {"PYTHONPATH": "site-packages"}
    finding = watch(tmp_path, "job.py", threads, cwd=tmp_path, env=env).first
    assert (finding["verdict"], finding["line"], finding["growth"]["per"]) == ("leak", 5, "trial")
    assert finding["growth"]["bytes"] == pytest.approx(8 << 20, rel=0.05)
