import subprocess
import uuid

import pytest

import jobctl
from tests.workloads import SLEEP


@pytest.fixture
def job():
    with jobctl.Job() as job:
        yield job


@pytest.fixture
def name():
    return f"test-{uuid.uuid4().hex[:12]}"


@pytest.fixture
def outsider():
    """Starts processes without jobctl, and ends them after the test."""
    started = []

    def start(args=SLEEP, **options):
        started.append(subprocess.Popen(args, **options))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()
