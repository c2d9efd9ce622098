"""Tells growth in new mappings from first writes to memory that was mapped earlier."""

from tfleak.analysis.accounts.account import Account
from tfleak.analysis.accounts.books import Books
from tfleak.analysis.model.timeline import minus


def newly_mapped_share(account: Account, books: Books) -> float | None:
    """Return the share of an account's growth for which its process took more address space.

    It is near 0 while a preallocated array is filled in, and near 1 for an ordinary leak. It is
    None if address space was not recorded.
    """
    process, gained = account.space.process, account.shape.gained
    timeline = process.timeline
    if not gained or all(sample.mapped is None for sample in timeline.samples):
        return None
    counts = [timeline.reserved, timeline.live or timeline.reserved]
    if process.is_injected:
        # An array from before the agent came may be filling beside a leak that has a line.
        named = timeline.total(
            other.bytes for other in books.accounts if other.line and not other.is_worker
        )
        counts = [minus(count, named) for count in counts]
    mapped = max(books.shape_beside(account, count).gained for count in counts)
    return min(mapped / gained, 1)
