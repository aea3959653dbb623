"""CPU time from readings of live processes. Each reading is: parent, own time, children's time."""

import pytest

from tests.lane import has, needs

if has("linux"):
    from jobctl._kernel.proctree.census import Ledger

FAMILY = {1: (0, 1, 0), 2: (1, 2, 0), 3: (2, 4, 0)}


@needs("linux")
@pytest.mark.parametrize(
    ("now", "exact", "total"),
    [
        pytest.param(FAMILY, {}, 7, id="all live"),
        pytest.param({1: (0, 1, 0), 2: (1, 2, 5)}, {}, 8, id="waited for"),
        pytest.param({1: (0, 1, 0), 2: (1, 3, 0)}, {}, 8, id="not waited for"),
        pytest.param({1: (0, 1, 7)}, {}, 8, id="two waited for in turn"),
        pytest.param({1: (0, 1, 2), 3: (0, 5, 0)}, {}, 8, id="an orphan"),
        pytest.param({}, {1: 9}, 9, id="the command waited for all"),
        pytest.param({}, {1: 1}, 7, id="all killed at once"),
    ],
)
def test_time_is_counted_once_whoever_goes(now, exact, total):
    ledger = Ledger()
    ledger.expect(1)
    ledger.update(FAMILY, {})
    ledger.update(now, exact)
    assert ledger.total == total
