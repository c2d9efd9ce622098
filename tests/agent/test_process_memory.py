import sys

import pytest
from support import run

CHECK = """
import subprocess
from tfleak.agent.sampling.process_memory import has_children
before = has_children()
child = subprocess.Popen(["sh", "-c", "read line; exit 7"], stdin=subprocess.PIPE)
during = has_children()
child.stdin.close()
while open(f"/proc/{child.pid}/stat").read().split()[2] != "Z":
    pass
print(before, during, has_children(), child.wait(), has_children())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a child is always assumed")
def test_looking_for_children_leaves_an_exit_code_to_the_job():
    assert run([sys.executable, "-c", CHECK]).stdout == "False True True 7 False\n"
