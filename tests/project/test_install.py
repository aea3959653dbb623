"""Installed alone, away from the checkout, jobctl does its main job."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lane import has, needs

pytestmark = needs("primary", "limits")

ROOT = Path(__file__).parents[2]
BLOCK = {"resources": {"limits": {"cpu": "500m", "memory": "64Mi"}}}
ENV = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}


def call(*args, cwd, code=0):
    result = subprocess.run(args, cwd=cwd, env=ENV, capture_output=True, text=True)
    assert result.returncode == code, result.stdout + result.stderr
    return result


def wheel(source):
    call(sys.executable, "-m", "pip", "wheel", "--wheel-dir", "dist", ".", cwd=source)
    (only,) = (source / "dist").iterdir()
    assert only.name.endswith("-py3-none-any.whl")
    return only


def git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    call("git", "init", cwd=source)
    call("git", "add", ".", cwd=source)
    call("git", *identity, "commit", "--no-gpg-sign", "--no-verify", "--message=All", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_install_runs_a_command_under_limits_with_no_other_package(tmp_path, package):
    # A copy, so that this tests the working tree, and works where there is no repository.
    source, venv = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT / "jobctl", source / "jobctl")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    scripts = venv / ("Scripts" if has("windows") else "bin")
    python, jobctl = scripts / "python", scripts / "jobctl"
    call(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    call(sys.executable, "-m", "pip", "--python", venv, "install", package(source), cwd=tmp_path)
    source.rename(tmp_path / "elsewhere")

    inspect = (
        "import importlib.metadata as m, jobctl, jobctl.monitor, jobctl.scheduler;"
        "print(*(d.name for d in m.distributions())); print(jobctl.__file__)"
    )
    installed, location = call(python, "-c", inspect, cwd=tmp_path).stdout.splitlines()
    assert installed == "jobctl"
    assert Path(location).is_relative_to(venv)
    assert Path(location).with_name("py.typed").is_file()

    (tmp_path / "block.json").write_text(json.dumps(BLOCK))
    hog = [python, "-c", "b'x' * 2**28"]
    said = call(jobctl, "run", "-f", "block.json", "--", *hog, cwd=tmp_path, code=137).stderr
    assert "oom: hit the memory limit of 64Mi" in said
    assert "limits: cpu 500m, memory 64Mi" in said

    as_yaml = ["run", "-f", ROOT / "tests/data/block.yaml", "--", *hog]
    assert (
        "pip install PyYAML"
        in call(python, "-m", "jobctl", *as_yaml, cwd=tmp_path, code=125).stderr
    )
