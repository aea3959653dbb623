"""A real Dask cluster of two worker processes, on loopback."""

import contextlib
import os
import subprocess
import sys

import pytest

from jobctl import UnsupportedError
from jobctl.scheduler import Scheduler
from jobctl.scheduler.dask import submit, worker_resources
from tests.docs.pages import blocks
from tests.lane import needs
from tests.scheduler.gates import NOTHING, PATIENCE, cpu, echo, python, until
from tests.scheduler.test_tasks import check_newer_options

on_a_cluster = needs("primary", "enforcement", "not guest")

WORKER_PID = python("import os; print(os.getppid())")

# Left alone, a worker may serve its status pages on every interface.
ON_LOOPBACK = """
import distributed, functools
distributed.Worker = functools.partial(distributed.Worker, host="127.0.0.1")
"""


@pytest.fixture(scope="module")
def client():
    """One worker has the cores, and the other has the memory."""
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=4,
            processes=True,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            memory_limit=0,
            resources=worker_resources(),
        ) as cluster,
        Client(cluster) as client,
    ):
        client.wait_for_workers(2, timeout=PATIENCE)
        offers = [{"cpu": 2, "memory": 2**28}, {"cpu": 1, "memory": 2**30}]

        async def offer(resources, dask_worker):
            await dask_worker.set_resources(**resources)

        for address, resources in zip(sorted(client.nthreads()), offers, strict=True):
            client.run(offer, resources, workers=[address])
        yield client


def worker_pids(client):
    return [pid for _, pid in sorted(client.run(os.getpid).items())]


@contextlib.contextmanager
def documented_worker(address):
    """Run the guide's worker.py."""
    script, _ = blocks("dask.md")
    with subprocess.Popen([sys.executable, "-c", ON_LOOPBACK + script, address]) as worker:
        try:
            yield worker
        finally:
            worker.kill()


@on_a_cluster
@needs("linux")
def test_a_jobs_controls_reach_the_worker(client):
    one = min(os.sched_getaffinity(0))
    show = python("import os; print(*os.sched_getaffinity(0))")
    placed = submit(client, show, affinity=iter([one]), priority="low", capture_output=True)
    assert int(placed.result(PATIENCE).stdout) == one
    assert (
        submit(client, ["sleep", "600"], timeout=0.2, grace=600).result(PATIENCE).returncode == -15
    )
    with pytest.raises(TypeError, match="parent"):
        submit(client, NOTHING, parent=None)


def test_a_worker_offers_what_a_scheduler_would():
    capacity = Scheduler().capacity
    assert worker_resources() == pytest.approx({n: float(q) for n, q in capacity.items()}, abs=1e-6)


def test_a_limit_that_no_worker_can_enforce_is_refused_before_dask_sees_it():
    with pytest.raises(UnsupportedError, match=r"nvidia\.com/gpu"):
        submit(None, NOTHING, resources={"limits": {"nvidia.com/gpu": 1}})


@on_a_cluster
@needs("linux")  # On Windows a virtual environment's launcher is the parent.
def test_tasks_are_placed_by_their_requests(client):
    wanted = [cpu("1500m"), {"requests": {"memory": "512Mi"}}] * 3
    futures = [submit(client, WORKER_PID, resources=b, capture_output=True) for b in wanted]
    assert [int(f.result(PATIENCE).stdout) for f in futures] == worker_pids(client) * 3


@on_a_cluster
def test_tasks_that_do_not_fit_together_take_turns(client, tmp_path):
    alone = python("import os, time; os.mkdir('lock'); time.sleep(0.1); os.rmdir('lock')")
    futures = [submit(client, alone, resources=cpu("1100m"), cwd=tmp_path) for _ in range(3)]
    assert [future.result(PATIENCE).returncode for future in futures] == [0, 0, 0]


@on_a_cluster
def test_a_task_that_passes_its_memory_limit_is_oom_and_its_worker_lives_on(client):
    before = worker_pids(client)
    block = {"requests": {"cpu": 2}, "limits": {"memory": "64Mi"}}
    hog = submit(client, python("b'x' * 2**29"), resources=block, capture_output=True)
    assert hog.result(PATIENCE).reason == "oom"
    assert submit(client, NOTHING, resources=block).result(PATIENCE).reason == "exited"
    assert worker_pids(client) == before


@on_a_cluster
def test_fractions_of_a_core_are_given_back_exactly(client):
    client.gather([submit(client, NOTHING, resources=cpu(f"{m}m")) for m in range(70, 400, 31)])
    free = client.run(lambda dask_worker: dask_worker.state.available_resources["cpu"])
    assert sorted(free.values()) == [1, 2]


@on_a_cluster
def test_an_argument_that_is_also_a_dask_key_stays_text(client):
    other = client.submit(str.upper, "replaced", key="word")
    args = [*python("import sys; print(sys.argv[1])"), other.key]
    assert submit(client, args, capture_output=True, text=True).result(PATIENCE).stdout == "word\n"


@on_a_cluster
@needs("linux")
def test_a_documented_worker_that_joins_late_takes_over_queued_tasks(tmp_path):
    from distributed import Client, LocalCluster

    cores = int(worker_resources()["cpu"])
    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster, set_as_default=False) as client,
        documented_worker(cluster.scheduler_address) as first,
    ):
        client.wait_for_workers(1, timeout=PATIENCE)
        # The first worker finishes nothing until the end, so speed does not decide the shares.
        script = f"while [ $PPID = {first.pid} -a ! -e go ]; do sleep 0.05; done; echo $PPID"
        options = {"cwd": tmp_path, "capture_output": True}
        futures = [
            submit(client, ["sh", "-c", script], resources=cpu(1), **options)
            for _ in range(20 + 2 * cores)
        ]
        until(lambda: sum(map(len, client.processing().values())) == len(futures))
        with documented_worker(cluster.scheduler_address) as late:
            try:
                until(lambda: sum(future.done() for future in futures) >= 10)
            finally:
                (tmp_path / "go").touch()
            pids = [int(future.result(PATIENCE).stdout) for future in futures]
    assert pids.count(late.pid) >= 10
    assert set(pids) == {first.pid, late.pid}


@on_a_cluster
def test_a_command_gets_threads_for_its_cores_and_not_the_nannys_one(client):
    def threads(resources, **options):
        options |= {"capture_output": True, "text": True}
        future = submit(client, echo("OMP_NUM_THREADS"), resources=resources, **options)
        return future.result(PATIENCE).stdout.strip()

    assert set(client.run(os.getenv, "OMP_NUM_THREADS").values()) == {"1"}
    assert [threads(cpu(cores)) for cores in (2, "1500m", "500m")] == ["2", "2", "1"]
    assert threads(cpu(2), env=os.environ | {"OMP_NUM_THREADS": "1"}) == "1"


@on_a_cluster
def test_it_takes_the_options_for_output_timedeltas_and_max_pids(client):
    check_newer_options(lambda code, **options: submit(client, python(code), **options))
    refused = submit(
        client, python("import os; os.system('exit')"), max_pids=1, capture_output=True
    )
    assert refused.result(PATIENCE).pid_limit_events
