"""Builds a program with PyInstaller, and checks that it starts commands without a fork.

python tests/run.py native --exec python -m tests.frozen
"""

import subprocess
import sys
import tempfile
from pathlib import Path

PROGRAM = """
import os, sys, threading, jobctl
threading.Thread(target=threading.Event().wait, daemon=True).start()
forks = []
os.register_at_fork(before=lambda: forks.append(1))
with jobctl.Job(memory="64Mi") as job:
    output = job.run(["echo", "hello"], capture_output=True).stdout
    print(sys.frozen, output, [job.popen(["sleep", "600"]).pid] == job.pids(), len(forks))
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "app.py").write_text(PROGRAM)
        build = [sys.executable, "-m", "PyInstaller", "--log-level=ERROR", "app.py"]
        subprocess.run(build, cwd=folder, check=True)
        print(printed := subprocess.check_output([f"{folder}/dist/app/app"], text=True))
        assert printed == "True b'hello\\n' True 0\n"
