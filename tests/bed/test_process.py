import io
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.bed import cache, suite
from tests.bed.lanes import LANES, Lane
from tests.bed.process import Command, Crashed
from tests.lane import needs


def test_a_command_that_falls_silent_fails_after_the_deadline(tmp_path):
    args = [sys.executable, "-c", "import time; time.sleep(600)"]
    with pytest.raises(cache.SetupError, match="froze"):
        Command(args, tmp_path, io.BytesIO(), io.BytesIO()).run(args, {}, silence=0.3)


def test_a_command_is_not_waited_for_after_its_last_words(tmp_path):
    args = [sys.executable, "-c", "import time; print('..it broke.', flush=True); time.sleep(600)"]
    with pytest.raises(Crashed, match="it broke"):
        Command(args, tmp_path, io.BytesIO(), io.BytesIO()).run(args, {}, last_words=b"it broke")


def test_two_threads_never_build_one_folder_together(tmp_path, monkeypatch):
    def build(folder):
        builds.append(folder)
        threading.Event().wait(0.3)

    monkeypatch.setattr(cache, "CACHE", tmp_path)
    builds = []
    with ThreadPoolExecutor(2) as pool:
        folders = list(pool.map(lambda _: cache.cached("x", 1, build), range(2)))
    assert folders == builds * 2


@needs("primary")
def test_a_test_that_takes_pytest_with_it_costs_only_itself(tmp_path, monkeypatch):
    (tests := tmp_path / "test_three.py").write_text(
        "import time, pytest\n"
        "def test_before(): pass\n"
        "@pytest.mark.timeout(0.1, method='thread')\n"
        "def test_that_hangs(): time.sleep(600)\n"
        "def test_after(): pass\n"
    )
    here = Lane(lambda command: command.run(command.with_python(sys.executable), {}), "", "")
    monkeypatch.setitem(LANES, "here", here)
    counts = suite.test("here", [str(tests)], tmp_path, output := io.BytesIO())
    assert counts == {"passed": 2, "failed": 1}
    assert b"test_that_hangs: pytest ended in it" in output.getvalue()
