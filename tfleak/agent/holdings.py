"""Turns the ledger's accounts into Holding events."""

from __future__ import annotations

import os
from typing import Any

from tfleak.agent import datasets
from tfleak.agent.journal import Journal
from tfleak.agent.ledger.library import Ledger, Reading
from tfleak.recording.events import Holding, RuntimeNode, Sample, Stage


class Holdings:
    """With no ledger, it has nothing to report."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.ledger: Ledger | None = None
        self._node_of_account: dict[int, int] = {}
        self._account_of_node: dict[int, int] = {}
        self._stage_of_node: dict[int, int] = {}
        self._labels: dict[int, str] = {}
        self._latest: dict[int, Holding] = {}

    def open(self, node: int, name: bytes) -> bool:
        account = self.ledger.open_holder(name) if self.ledger else None
        if account:
            self._node_of_account[account] = node
            self._account_of_node[node] = account
        return bool(account)

    def claim(self, node: int, tensors: list[Any]) -> None:
        """A source keeps its data from the start, whether or not an element is ever drawn."""
        account = self._account_of_node.get(node)
        if self.ledger and account:
            for address in filter(None, map(datasets.host_address, tensors)):
                self.ledger.claim(address, account)

    def label(self, stage: Stage) -> None:
        places = (f" at {os.path.basename(f.file)}:{f.line}" for f in stage.call.frames)
        self._labels[stage.id] = stage.call.name + next(places, "")

    def belongs(self, node: int, stage: int) -> None:
        self._stage_of_node[node] = stage

    def read(self, sample: Sample) -> list[Holding]:
        """Fill in the sample's ledger figures, and return the holdings that have changed."""
        if not self.ledger:
            return []
        self.ledger.hook_new_libraries()
        if self.ledger.overflowed():
            self._journal.note("The ledger's table filled up, so stages may hold more than shown.")
        sample.drawn = self.ledger.elements_drawn()
        sample.pool_size = sample.pool_used = sample.pool_peak = 0
        for pool in self.ledger.pools():
            if pool.heap_bytes:
                sample.pool_size += pool.heap_bytes
                sample.pool_used += pool.live_bytes
                sample.pool_peak += pool.peak_bytes
            else:
                sample.device_used[pool.name.decode("ascii", "replace")] = pool.live_bytes
        changed = []
        for reading in self.ledger.changed_holders():
            holding = _holding(self._node(reading), reading)
            if holding != self._latest.get(holding.holder):
                self._latest[holding.holder] = holding
                changed.append(holding)
        return changed

    def largest(self) -> tuple[int, str]:
        if not self._latest:
            return 0, ""
        holding = max(self._latest.values(), key=lambda holding: holding.bytes)
        stage = self._stage_of_node.get(holding.holder, 0)
        return holding.bytes, self._labels.get(stage, "a stage that TensorFlow added")

    def _node(self, reading: Reading) -> int:
        if reading.holder not in self._node_of_account:
            node = RuntimeNode(self._journal.new_id(), reading.kind.decode("ascii", "replace"))
            node.input = self._node_of_account.get(reading.neighbour)
            node.output = self._node_of_account.get(-reading.neighbour)
            self._node_of_account[reading.holder] = node.id
            self._journal.define(node)
        return self._node_of_account[reading.holder]


def _holding(node: int, reading: Reading) -> Holding:
    holding = Holding(node, "host", "measured", max(reading.bytes, 0), max(reading.peak_bytes, 0))
    holding.iterators = reading.iterators
    holding.peak_iterators = reading.peak_iterators
    holding.iterators_made = reading.iterators_made
    if reading.peak_queued > 0:
        holding.elements = max(reading.queued, 0)
        holding.peak_elements = reading.peak_queued
    if reading.received and reading.received_bytes:
        holding.element_bytes = reading.received_bytes // reading.received
        holding.foreign_share = round(reading.received_foreign_bytes / reading.received_bytes, 2)
    return holding
