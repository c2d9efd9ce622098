"""One holder's part in a forecast."""

from dataclasses import dataclass, field

from tfleak.analysis.accounts.account import Account
from tfleak.analysis.forecast.trend import Curve


@dataclass(frozen=True)
class Term:
    low: Curve = field(default_factory=Curve)
    likely: Curve = field(default_factory=Curve)
    high: Curve = field(default_factory=Curve)
    claim: str = ""  # what it is taken to do, as a sentence without its stop
    is_tensors: bool = False  # which a GPU would hold
    is_the_hosts: bool = False  # though it comes of what a GPU holds
    unknown: str | None = None  # why it has no upper end
    is_finding: bool = False  # the report says that it grows, so its claim is always listed

    @property
    def curves(self) -> tuple[Curve, Curve, Curve]:
        return self.low, self.likely, self.high


def growth_of(account: Account) -> str:
    """Return the subject of a claim, such as "The growth at train.py:12"."""
    return f"The growth {'at' if account.line else 'of'} {account.name}"
