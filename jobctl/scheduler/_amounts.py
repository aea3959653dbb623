"""Amounts of resources that stand outside a ``resources:`` block."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from .. import Quantity, QuantityError, Resources
from .._values.quantity import Amount
from ._text import printable


@contextlib.contextmanager
def blamed(place: str) -> Iterator[None]:
    """Put the place in front of a complaint about a value."""
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = next(k for k in (QuantityError, ValueError, TypeError) if isinstance(error, k))
        raise kind(printable(f"{place}: {error}")) from None


def as_resources(block: Resources | Mapping[str, Any] | None) -> Resources:
    return block if isinstance(block, Resources) else Resources.from_mapping(block)


def checked_amounts(amounts: Mapping[str, Amount]) -> dict[str, Quantity]:
    """Hold names and amounts to the rules for a container's, so that a task could ask for them."""
    try:
        # A container's huge pages must come with cpu or memory.
        return dict(Resources(requests={"cpu": 0}, limits=amounts).limits)
    except (TypeError, ValueError) as error:
        message = str(error).removeprefix("limits.").replace(" in limits", "", 1)
        raise type(error)(message) from None
