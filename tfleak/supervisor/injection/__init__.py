"""Starts a thread in a running Python process, for `tfleak attach --inject`."""


class Refusal(Exception):
    """Injection is not possible, and the job is unchanged. The message says why and what to do."""
