"""What docs/guide-notebooks.md promises, in a real Jupyter kernel."""

import pytest

from tests.lane import needs
from tests.workloads import WINDOWS

pytestmark = needs("enforcement", "primary")


def execute(*cells):
    """What each cell printed."""
    import nbclient
    from nbformat import v4

    notebook = v4.new_notebook(cells=list(map(v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, timeout=60).execute()
    outputs = (cell.outputs for cell in notebook.cells)
    return ["".join(o.text for o in each if o.get("name") == "stdout").strip() for each in outputs]


def test_the_later_limit_holds_joblibs_workers_and_the_kernel_survives():
    printed = execute(
        "import os, sys, jobctl; first = jobctl.limit_self(cpu='500m', memory='2Gi').job",
        "job = jobctl.limit_self(cpu=2, memory='600Mi').job\n"
        "print(job is first, job.limits.memory)",
        """
from joblib import Parallel, delayed
workers = set(Parallel(2)(delayed(os.getpid)() for _ in range(8)))
print(os.getpid() not in workers, workers <= set(job.pids()))
""",
        """
try:
    Parallel(2)([delayed(lambda: len(b"x" * 2**30))()])
except Exception as error:
    print(type(error).__name__, job.oom_events > 0)
""",
        "print((await jobctl.run_async([sys.executable, '-c', ''])).reason)",
    )
    error = "MemoryError" if WINDOWS else "TerminatedWorkerError"
    assert printed == ["", "True 600Mi", "True True", f"{error} True", "exited"]


def test_a_cell_that_passes_the_limit_raises_on_windows_and_loses_its_kernel_on_linux():
    from nbclient.exceptions import CellExecutionError, DeadKernelError

    expected = (CellExecutionError, "MemoryError") if WINDOWS else (DeadKernelError, "died")
    with pytest.raises(expected[0], match=expected[1]):
        execute("import jobctl; jobctl.limit_self(memory='300Mi')", "held = b'x' * 2**30")
