"""Windows' units, as pure arithmetic."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobctl import Quantity
from jobctl._kernel.common import CORE
from jobctl._kernel.windows import rates
from jobctl._values.quantity import nanos


@pytest.mark.parametrize(
    ("cores", "processors", "rate"),
    [
        *[(1, 4, 2500), (2, 3, 6666), (1, 12, 833), (1, 128, 78), (16, 8, 10000), (0.5, 8, 625)],
        (0.57, 1, 5700),  # Floating point gives 5699.
        (0.001, 64, 1),
    ],
)
def test_rates_agree_with_kubelets(cores, processors, rate):
    assert rates.cpu_rate(nanos(Quantity(cores)), processors * CORE) == rate


@given(rate=st.integers(1, 10_000), whole=st.integers(CORE // 10_000, 2048 * CORE))
def test_a_rate_that_is_read_and_written_again_stays_the_same(rate, whole):
    assert rates.cpu_rate(rates.nanocores(rate, whole), whole) == rate


def test_each_doubling_adds_one_to_the_weight_within_its_range():
    cores = ["1n", "125m", "250m", "500m", 1, 2, 16, 1000]
    assert [rates.cpu_weight(nanos(Quantity(each))) for each in cores] == [1, 2, 3, 4, 5, 6, 9, 9]
