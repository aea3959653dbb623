"""A scheduler of one's own, in asyncio."""

import asyncio
import subprocess
import sys

from tests.cli.commands import DATA
from tests.lane import needs
from tests.workloads import MI, SLEEP

EXAMPLE = (DATA / "asyncio_scheduler.py").read_text()


def check(output, exited):
    lines = output.splitlines()
    assert "example-0 now has 400Mi" in lines
    assert {line for line in lines if "out of memory" in line} == {"example-1 ran out of memory"}
    assert f"{exited} of 200 exited" in lines


@needs("enforcement", "primary")
def test_it_resizes_one_job_and_reports_the_oom_of_another():
    output = subprocess.check_output([sys.executable, "-c", EXAMPLE], text=True)
    check(output, exited=199)
    assert "urgent work exited\nservers ended with" in output
    assert sys.platform == "win32" or output.endswith("[-15, -15, -15]\n")


@needs("standin")
def test_it_does_so_on_the_selector_loop_when_the_stand_in_plays_the_kernel(standin, capsys):
    example = {"__name__": "example"}
    exec(EXAMPLE, example)

    async def started(name):
        while not (jobs := [job for job in example["running"] if job.name == name and job.pids()]):
            await asyncio.sleep(0.05)
        return jobs[0]

    async def play_the_kernel():
        growing, _ = await started("example-0"), await started("example-1")
        standin.job("example-1").post(standin.JOB_MEMORY_LIMIT)
        standin.job("example-0").report(commit=70 * MI)
        while growing.limits.memory < 400 * MI:
            await asyncio.sleep(0.05)
        growing.kill()

    async def main():
        commands = [SLEEP, SLEEP, *[example["QUICK"]] * 198]
        await asyncio.gather(example["main"](commands), play_the_kernel())

    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        runner.run(main())
    check(capsys.readouterr().out, exited=198)
