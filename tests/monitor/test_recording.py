"""A recording as data: its bounds, and its plot."""

import pickle
import re
import tracemalloc
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobctl import monitor
from tests.lane import needs
from tests.monitor.made_up import phase, recording_of
from tests.workloads import MI

SVG = "{http://www.w3.org/2000/svg}"


def elements(recording, tag):
    return list(ElementTree.fromstring(recording.to_svg()).iter(SVG + tag))


def texts(recording):
    return [text.text for text in elements(recording, "text")]


def levels(path):
    return [float(y) for y in re.findall(r"(?:M[\d.]+ |V)([\d.]+)", path.get("d"))]


def limit_lines(recording):
    return [path for path in elements(recording, "path") if path.get("stroke-dasharray")]


def test_the_public_names():
    assert monitor.__all__ == ["Recording", "metrics_app", "record", "statistics", "statistics_app"]


@pytest.fixture(scope="module")
def long():
    spike = phase(1, 7, 900, 40, memory_limit=1024 * MI, oom_events=1)
    return recording_of(phase(1000), spike, phase(19_000))


def test_old_samples_merge_and_keep_their_peaks(long):
    rows = list(zip(*long.columns().values(), strict=True))
    assert len(rows) <= 8192
    [(seconds, *figures)] = [row for row in rows if row[1:] != (0.5, 100 * MI, 1)]
    assert figures == [7, 900 * MI, 40]
    assert seconds == pytest.approx(100.1, abs=1)


def test_recent_samples_stay_as_they_were(long):
    seconds = long.columns()["seconds"]
    assert seconds == sorted(set(seconds))
    assert seconds[-2048:] == [tick * 0.1 for tick in range(20_001 - 2047, 20_002)]


def test_a_long_plot_is_small_and_still_shows_the_peaks_and_the_oom(long):
    assert {"peak 7", "peak 900", "OOM", "minutes"} <= set(texts(long))
    jagged = recording_of((phase(12) + phase(12, 2, 300)) * 330)
    assert len(jagged.to_svg()) < 60_000


@needs("primary")
def test_memory_stays_under_5_mb_however_many_samples_come():
    samples = (phase(1, n % 977 / 100, 1 + n % 9973)[0] for n in range(40_000))
    tracemalloc.start()
    try:
        recording = recording_of(samples, interval=7 * 86_400 / 40_000)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()
    assert recording.columns()["seconds"][-1] == pytest.approx(7 * 86_400)


def test_a_recording_pickles():
    recording = recording_of(phase(5), name="build")
    copy = pickle.loads(pickle.dumps(recording))
    assert (copy.to_svg(), copy.recommend()) == (recording.to_svg(), recording.recommend())
    assert repr(copy) == "<jobctl.monitor.Recording of 'build', 0.5 s, peak memory 100.0Mi>"


def test_changing_the_columns_does_not_change_the_recording():
    recording = recording_of(phase(2))
    recording.columns()["processes"].clear()
    assert recording.columns()["processes"] == [1, 1]


def test_use_and_limits_are_drawn_where_the_axes_say():
    recording = recording_of(phase(5, 0.2, 100, cpu_limit=0.6, memory_limit=300 * MI))
    assert {"CPU (cores)", "Memory (Mi)", "limit 0.6", "limit 300"} <= set(texts(recording))
    labels = [text for text in elements(recording, "text") if text.get("text-anchor") == "end"]
    heights = {label.text: pytest.approx(float(label.get("y")), abs=5) for label in labels}
    curves = [path for path in elements(recording, "path") if path.get("stroke-linejoin")]
    assert list(map(levels, curves)) == [[heights["0.2"]], [heights["100"]]]
    assert list(map(levels, limit_lines(recording))) == [[heights["0.6"]], [heights["300"]]]


def test_there_is_no_line_without_a_limit_and_no_mark_without_an_oom():
    recording = recording_of(phase(5))
    assert not limit_lines(recording)
    assert "OOM" not in texts(recording)


def test_a_limits_line_follows_its_changes():
    low, high = (phase(5, memory_limit=size * MI) for size in (128, 256))
    recording = recording_of(low, high, phase(5), low)
    [line] = limit_lines(recording)
    first, second, third = levels(line)
    assert first == third > second
    assert line.get("d").count("M") == 2
    assert "limit 128 to 256" in texts(recording)


def test_an_oom_is_marked_at_its_time():
    recording = recording_of(phase(9), phase(1, oom_events=1), phase(10))
    places = {text.text: text.get("x") for text in elements(recording, "text")}
    assert places["OOM"] == places["1"]


def test_figures_that_are_missing_are_said_to_be():
    assert "not measured" in texts(recording_of(phase(5, mebibytes=None)))
    assert "No samples" in texts(recording_of())


def test_a_name_stays_text():
    name = "</title><script>&'\"]]>"
    recording = recording_of(phase(1), name=name)
    assert name in texts(recording)
    assert not elements(recording, "script")


def test_a_long_name_is_cut_to_fit_and_is_whole_in_the_title():
    recording = recording_of(phase(1), name="W" * 200)
    assert max(map(len, texts(recording))) < 50
    assert "W" * 200 in elements(recording, "title")[0].text


def luminance(colour):
    parts = (((part / 255 + 0.055) / 1.055) ** 2.4 for part in bytes.fromhex(colour))
    return sum(w * part for w, part in zip((0.2126, 0.7152, 0.0722), parts, strict=True))


@pytest.mark.parametrize("background", ["ffffff", "111111", "1e1e1e"])
def test_every_colour_stands_out_on_light_and_dark_themes(background):
    svg = recording_of(phase(1, cpu_limit=1, memory_limit=MI, oom_events=1)).to_svg()
    colours = set(re.findall(r'"#(\w{6})"', svg))
    assert len(colours) == 4
    for colour in colours:
        dark, light = sorted(luminance(each) + 0.05 for each in (colour, background))
        assert light / dark > 3.8, colour


@given(st.floats(1e-6, 1e7), st.floats(0, 1024), st.floats(0, 2**24))
def test_the_plot_stays_in_its_frame_at_any_scale(interval, cores, mebibytes):
    recording = recording_of(phase(1, 0, 0), phase(2, cores, mebibytes), interval=interval)
    for path in elements(recording, "path"):
        assert re.fullmatch(r"[MHVZlhv\d. -]+", path.get("d"))
        assert all(0 < y < 400 for y in levels(path))
    shown = elements(recording, "text")
    assert all(0 < float(text.get("x")) < 720 for text in shown)
    assert len({(text.text, text.get("y")) for text in shown}) == len(shown)


def test_a_recording_becomes_plain_values():
    recording = recording_of(phase(2), name="build")
    assert recording.to_dict() == {"name": "build", **recording.columns()}
