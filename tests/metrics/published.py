"""Reads tfleak's metrics with the ecosystem's own readers, and makes up what they are made from."""

import sys
import types
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tfleak.supervisor.tree import TreeMemory
from tfleak.supervisor.watcher import Status

# If this module exists, TensorBoard reads event files without importing TensorFlow.
sys.modules["tensorboard.compat.notf"] = types.ModuleType("tensorboard.compat.notf")


def samples(text):
    families = text_string_to_metric_families(text)
    return [sample for family in families for sample in family.samples]


def values(text, name, label=None):
    """Map the values of one label to those of the gauge `tfleak_NAME`."""
    found = [sample for sample in samples(text) if sample.name == f"tfleak_{name}"]
    return {sample.labels.get(label): sample.value for sample in found}


def value(text, name):
    return values(text, name).get(None)


def scrape(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=120) as response:
        return response.read().decode()


def scalars(run: Path):
    """Map each tag of a TensorBoard run to its (step, value) pairs."""
    reader = EventAccumulator(str(run), size_guidance={"scalars": 0}).Reload()
    return {
        tag: [(event.step, event.value) for event in reader.Scalars(tag)]
        for tag in reader.Tags()["scalars"]
    }


def status(steps=1, ram=1 << 30, holders=(), gpus=()):
    memory = TreeMemory(ram, 0, ram, 0, [1])
    return Status(steps, 1.0, memory, list(holders), False, ram, 8 << 30, None, gpus=gpus)
