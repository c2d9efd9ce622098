"""The exceptions that end a command early."""


class Misuse(Exception):
    """tfleak was asked for something that it cannot do. The text names the cause and the remedy."""


class Stopped(KeyboardInterrupt):
    """One job of an experiment was told to stop, other than by Ctrl-C."""
