"""The arithmetic of advice. test_record.py has it meet real jobs."""

import itertools
import os

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import jobctl
from jobctl import MemoryUsage, Quantity, Resources, monitor
from jobctl._core.need import Need, Pace
from tests.lane import needs
from tests.monitor.made_up import phase, recording_of
from tests.workloads import MI, SPIN


def advice(*phases, **options):
    return recording_of(*phases, **options).recommend().to_dict()


def test_requests_are_the_90th_percentile_plus_15_percent_and_the_limit_is_above_the_peak():
    assert advice(phase(85, 0.1, 10), phase(10, 0.4, 100), phase(5, 2, 300)) == {
        "requests": {"cpu": "500m", "memory": "120Mi"},
        "limits": {"memory": "384Mi"},
    }


def test_no_more_cpu_is_requested_than_the_machine_has():
    assert advice(phase(10, 1.98), processors=2)["requests"]["cpu"] == "2"


def test_an_idle_command_is_still_given_something():
    assert advice(phase(5, 0, 0.2)) == {
        "requests": {"cpu": "10m", "memory": "1Mi"},
        "limits": {"memory": "9Mi"},
    }


def test_time_in_which_the_job_was_empty_does_not_lower_the_requests():
    empty = phase(500, 0, 0, processes=0)
    assert advice(empty, phase(10), empty) == advice(phase(10))


def test_merging_does_not_turn_percentiles_into_peaks():
    pattern = phase(19, 0.1, 10) + phase(1, 2, 300)
    assert advice(pattern * 500) == advice(pattern)


def test_memory_that_the_kernel_does_not_measure_gets_no_advice():
    assert advice(phase(5, 0.4, None)) == {"requests": {"cpu": "500m"}}


def test_after_an_oom_the_request_and_the_limit_are_both_above_the_limit_that_was_hit():
    given = advice(phase(1, mebibytes=3, memory_limit=128 * MI, oom_events=1))
    assert (given["requests"]["memory"], given["limits"]["memory"]) == ("160Mi", "256Mi")


@pytest.mark.parametrize("afterwards", [None, 64 * MI])
def test_a_limit_that_was_changed_right_after_an_oom_still_counts(afterwards):
    before = phase(1, mebibytes=3, memory_limit=128 * MI)
    after = phase(1, mebibytes=3, memory_limit=afterwards, oom_events=1)
    assert advice(before, after)["limits"]["memory"] == "256Mi"


def test_after_heavy_throttling_the_request_and_the_cap_are_both_above_the_cap_that_was_hit():
    # Bursts can be throttled in many periods while the average stays low.
    given = advice(phase(10, 0.1, cpu_limit=0.25, throttled_seconds=0.03))
    assert (given["requests"]["cpu"], given["limits"]["cpu"]) == ("300m", "500m")


def test_a_cap_that_was_seldom_hit_is_kept():
    start = phase(2, 0.25, cpu_limit=0.25, throttled_seconds=0.1)
    given = advice(start, phase(98, 0.05, cpu_limit=0.25))
    assert (given["requests"]["cpu"], given["limits"]["cpu"]) == ("60m", "250m")


def test_a_cap_that_would_pass_the_whole_machine_is_left_out():
    given = advice(phase(10, 1.5, cpu_limit=1.5, throttled_seconds=0.1), processors=2)
    assert (given["requests"]["cpu"], given["limits"].get("cpu")) == ("1800m", None)


@given(st.integers(0, 2**44))
def test_the_memory_limit_is_above_the_peak_but_near_it_and_in_round_units(peak):
    limit = recording_of(phase(1, mebibytes=peak / MI)).recommend().limits["memory"].value
    assert peak * 1.2 <= limit <= max(peak * 1.36, peak + 13 * MI)
    assert limit % MI == 0
    assert len(f"{limit:b}".strip("0")) <= 4


@given(
    st.lists(
        st.builds(
            phase,
            st.integers(1, 3),
            st.floats(0, 64),
            st.none() | st.floats(0, 2**20),
            cpu_limit=st.none() | st.floats(0.001, 64),
            memory_limit=st.none() | st.integers(MI, 2**40),
            oom_events=st.integers(0, 1),
            throttled_seconds=st.sampled_from([0, 0.1]),
        ),
        min_size=1,
        max_size=4,
    )
)
def test_any_history_gives_a_block_that_can_be_pasted(phases):
    resources = recording_of(*phases).recommend()
    assert Resources.from_mapping(yaml.safe_load(resources.to_yaml())) == resources
    assert resources.requests["cpu"] >= Quantity("10m")


def look(held, cache, peak, limit=None):
    return MemoryUsage(
        required_bytes=held * MI,
        charged_bytes=(held + cache) * MI,
        peak_bytes=peak and peak * MI,
        limit_bytes=limit and limit * MI,
    )


def need_of(*looks):
    need = Need()
    for before, now in itertools.pairwise(looks):
        need.note(before, now)
    need.settle()
    return need.take()


LOOKS = {
    "growth": (look(10, 0, 10), look(30, 0, 30), 30),
    "a spike": (look(10, 0, 10), look(10, 0, 90), 90),
    "a spike on top of cache": (look(10, 500, 510), look(10, 500, 590), 90),
    "a spike, and then new cache": (look(10, 0, 10), look(10, 30, 90), 90),
    "new cache": (look(10, 100, 110), look(10, 400, 410), 10),
    "new cache, and then an exit": (look(10, 100, 110), look(0, 400, 410), 10),
    "a deleted file": (look(10, 400, 410), look(10, 0, 411), 11),
    "an earlier run's peak": (look(10, 0, 900), look(20, 0, 900), 20),
    "cache that fills the limit": (look(10, 200, 210, 256), look(10, 246, 256, 256), 10),
    "a spike that pushes cache out": (look(10, 246, 256, 256), look(10, 166, 256, 256), 90),
    "a deleted file at the limit": (look(10, 246, 256, 256), look(10, 0, 256, 256), 10),
    "a kernel with no peak": (look(10, 0, None), look(20, 50, None), 20),
}


@pytest.mark.parametrize(("before", "now", "need"), LOOKS.values(), ids=LOOKS)
def test_need_takes_in_spikes_and_leaves_out_cache(before, now, need):
    assert need_of(before, now) == need * MI


def test_a_file_that_is_seen_half_deleted_at_the_limit_is_no_spike():
    assert need_of(*(look(10, cache, 256, 256) for cache in (246, 166, 80, 0))) == 10 * MI


def looks_between_samples(cache_at, seconds):
    pace, times, before, tick = Pace(), [], look(10, 0, 10), 1
    while (time := min(pace.next_look, tick / 10)) < seconds:
        if time < tick / 10:
            pace.spend()
            times.append(time)
        else:
            tick += 1
        now = look(10, cache_at(time), 10)
        pace.note(before, now, time)
        before = now
    return times


def test_a_steady_job_gets_extra_looks_only_as_it_starts():
    assert 0 < max(looks_between_samples(lambda time: 0, 60)) < 1


def test_moving_cache_is_followed_closely_but_within_a_budget():
    times = looks_between_samples(lambda time: int(time * 1000), 60)
    assert sum(time < 1 for time in times) >= 85
    assert len(times) <= 150 + 60


@needs("enforcement", "linux", "not emulated")
def test_time_spent_waiting_for_a_processor_counts_as_need():
    core = [min(os.sched_getaffinity(0))]
    with jobctl.Job(affinity=core) as others, jobctl.Job(affinity=core) as job:
        others.popen(SPIN)
        with monitor.record(job) as recording:
            job.run(SPIN, timeout=1.5)
    assert recording.cpu_seconds < 0.7 * recording.wall_seconds
    assert float(recording.recommend().requests["cpu"]) >= 0.8
