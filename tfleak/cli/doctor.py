"""tfleak doctor."""

import click

from tfleak.cli import options
from tfleak.cli.messages import say


@click.command()
@options.python
def doctor(python: str | None) -> None:
    """Show what tfleak can measure on this machine.

    It watches a job that only imports TensorFlow, and prints the versions, GPUs and memory limit
    that it finds, and whether stages and lines can be measured.

    \b
    Examples:
      tfleak doctor
      tfleak doctor --python /opt/envs/tf/bin/python
    """
    from tfleak.experiments.doctor import examine
    from tfleak.session.commands import interpreter

    for name, answer in examine(interpreter(python)):
        say(f"{name:<18}{answer}")
