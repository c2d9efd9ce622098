"""The one part of the agent that changes the job, and only when it is asked to.

changes.py          the changes that `--try` can make. apply.py makes them
patched_files.py    the patched text that a rerun for `tfleak fix` executes, and whether it did
source_hooks.py     makes Python read that text in place of the user's files
seeding.py          seeds a rerun for `tfleak fix`
results.py          records what such a rerun computes
value_digests.py    the digest of a batch or of a step's result
variable_digests.py the digests of the job's variables
"""
