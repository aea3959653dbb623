"""`run --recommend` and `--plot`."""

import json
from xml.etree import ElementTree

import yaml

from jobctl import Quantity, Resources
from tests.cli.commands import WAITER, complaint, jobctl, python, ready, started
from tests.lane import needs

pytestmark = needs("limits")

HOLD_50MI = python("held = b'x' * (50 << 20); print('out')")


@needs("not wine")
def test_the_advice_is_a_block_under_which_the_command_succeeds(tmp_path):
    result = jobctl("run", "--quiet", "--recommend", "--", *HOLD_50MI)
    assert (result.returncode, result.stdout) == (0, "out\n")
    advice = Resources.from_mapping(yaml.safe_load(result.stderr)["resources"])
    assert Quantity("50Mi") < advice.limits["memory"] < Quantity("150Mi")
    assert advice.requests.keys() == {"cpu", "memory"}

    (tmp_path / "advice.yaml").write_text(result.stderr)
    again = jobctl("run", "-f", tmp_path / "advice.yaml", "--", *HOLD_50MI)
    assert again.returncode == 0
    assert f"memory {advice.limits['memory']}" in again.stderr


@needs("not wine")
def test_after_an_oom_the_json_advises_more_than_the_limit(tmp_path):
    report = tmp_path / "report.json"
    result = jobctl("run", "--memory=40Mi", "--recommend", "--report", report, "--", *HOLD_50MI)
    advice = Resources.from_mapping(json.loads(report.read_text())["recommendation"])
    assert result.returncode == 137
    assert advice.limits["memory"] > Quantity("40Mi")
    assert f"{advice.to_yaml()}# The run did not succeed" in result.stderr


@needs("not wine")
def test_the_plot_is_drawn_even_after_a_timeout(tmp_path):
    options = ["--plot", tmp_path / "use.svg", "--timeout", "0.3", "--name", "plotted"]
    complaint(jobctl("run", *options, "--", *python("while True: pass")), 124)
    svg = ElementTree.parse(tmp_path / "use.svg").getroot()
    assert svg.tag == "{http://www.w3.org/2000/svg}svg"
    assert "plotted" in "".join(svg.itertext())


def test_a_plot_is_not_saved_under_another_formats_name(tmp_path):
    assert ".svg" in complaint(jobctl("run", "--plot", tmp_path / "use.png", "program"), 125)


@needs("primary")
def test_a_command_that_cannot_start_gets_no_advice_and_no_plot(tmp_path):
    complaint(jobctl("run", "--recommend", "--plot", tmp_path / "use.svg", "no-such-program"), 127)
    assert not (tmp_path / "use.svg").exists()


def test_on_windows_the_advice_covers_the_peak_commit(standin, tmp_path):
    options = ["--recommend", "--json", "--plot", tmp_path / "use.svg"]
    with started("run", *options, "--", *WAITER) as process:
        ready(process)
        standin.job().report(user_seconds=0.1, commit=10 << 20, peak=200 << 20)
        _, said = process.communicate()
    assert Quantity(json.loads(said)["recommendation"]["limits"]["memory"]) > Quantity("200Mi")
    assert ElementTree.parse(tmp_path / "use.svg").getroot().tag.endswith("svg")
