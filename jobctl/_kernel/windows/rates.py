"""Cores to Windows' units and back. Pure arithmetic."""

import math

from ..common import CORE

FULL_RATE = 10_000


def cpu_rate(nanocores: int, whole: int) -> int:
    """Windows' unit: ten-thousandths of the whole machine, or of the enclosing job's cap."""
    return min(max(nanocores * FULL_RATE // whole, 1), FULL_RATE)  # The kernel refuses 0.


def nanocores(rate: int, whole: int) -> int:
    """Rounded up, so that ``cpu_rate`` gives the same rate back."""
    return -(-rate * whole // FULL_RATE)


def cpu_weight(nanocores: int) -> int:
    """One core has the default weight of 5, and each doubling adds one, from 1 to 9."""
    return min(max(5 + round(math.log2(nanocores / CORE)), 1), 9)
