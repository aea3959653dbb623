"""mp_context and executor. Each pool runs in a program of its own, as a user's would."""

import multiprocessing
import pickle
import subprocess
import textwrap
from unittest import mock

import pytest

import jobctl
from jobctl._core import killable_pool
from tests.lane import has, needs
from tests.workloads import PATIENCE, PYTHON, WINDOWS

pytestmark = needs("jobs")

every_method = pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())


@pytest.fixture
def program(tmp_path, name, monkeypatch):
    """Runs `main` under a __main__ guard, and returns what it printed."""
    monkeypatch.setenv("JOB_NAME", name)

    def run(main, top=""):
        file = tmp_path / "program.py"
        body = textwrap.indent(textwrap.dedent(main), "    ")
        # In this order, jobs close at exit before pools do.
        head = "import gc, multiprocessing.pool, os, time, jobctl\nfrom tests.core import tasks"
        file.write_text(f"{head}\nNAME = {name!r}\n{top}\nif __name__ == '__main__':\n{body}")
        no_site = [] if has("standin") else ["-S"]
        done = subprocess.run([PYTHON, *no_site, file], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, ""), done.stderr
        return done.stdout.split()

    return run


@every_method
def test_workers_and_their_replacements_are_in_the_job(program, method):
    printed = program(f"""
        with jobctl.Job(name=NAME) as job:
            with job.mp_context({method!r}).Pool(1, maxtasksperchild=1) as pool:
                pids, inside = zip(*[pool.apply(tasks.whereabouts) for _ in range(2)])
            print(len(set(pids)) > 1 or os.name == "nt", *inside, os.getpid() in job.pids())
    """)
    assert printed == ["True", "True", "True", "False"]


@pytest.mark.parametrize(
    "ending",
    [
        "pass",
        "job.close()",
        "job.kill(); pool.terminate()",
        "next(pool.imap(bytes, [2**22] * 50)); job.close(); pool.terminate()",
    ],
    ids=["open", "closed", "killed", "in mid-message"],
)
def test_a_pool_that_outlives_its_job_does_not_hold_up_the_exit(program, ending):
    main = "job = jobctl.Job(); pool = job.mp_context().Pool(1); print(pool.apply(abs, [-1]))"
    assert program(f"{main}; {ending}") == ["1"]


@pytest.mark.skipif(WINDOWS, reason="there the results have no lock, and come as whole messages")
@pytest.mark.parametrize("written", [b"", b"\x7f\0\0\0half"], ids=["nothing", "half a message"])
def test_a_pool_ends_although_a_worker_died_while_answering(program, written):
    printed = program(f"""
        with jobctl.Job() as job:
            pool = job.mp_context().Pool(1)
            (worker,) = multiprocessing.active_children()
            with multiprocessing.get_context("fork").Pool(1):  # It holds copies of the pipes.
                pool.apply_async(tasks.die_while_answering, [{written!r}])
                multiprocessing.connection.wait([worker.sentinel])
                pool.terminate()
                pool.join()
            print(multiprocessing.active_children())
    """)
    assert printed == ["[]"]


@every_method
def test_a_closed_pool_finishes_its_work_and_lets_its_workers_exit(program, method):
    printed = program(f"""
        with jobctl.Job() as job:
            pool = job.mp_context({method!r}).Pool(1)
            (worker,) = multiprocessing.active_children()
            sizes = pool.map_async(len, [bytes(2**20)] * 8)
            pool.close()
            pool.join()
            print(sum(sizes.get(0)), worker.exitcode)
    """)
    assert printed == [str(2**23), "0"]


def test_terminating_a_pool_with_a_backlog_fails_none_of_its_tasks(program):
    printed = program("""
        with jobctl.Job() as job:
            with job.mp_context().Pool(1) as pool:
                pool.apply(int)
                pool.apply_async(time.sleep, [600])
                pool.apply_async(len, [bytes(2**22)], error_callback=print)
                while not pool._taskqueue.empty():
                    time.sleep(0.01)
            pool.join()
            print(multiprocessing.active_children())
    """)
    assert printed == ["[]"]


@every_method
def test_a_worker_that_is_killed_at_birth_just_has_an_exit_code(program, method):
    printed = program(f"""
        with jobctl.Job() as job:
            assign = jobctl.Job.assign
            jobctl.Job.assign = lambda *args, **options: assign(*args, **options) or job.kill()
            worker = job.mp_context({method!r}).Process(target=int)
            worker.start()
            worker.join()
            print(worker.exitcode != 0)
    """)
    assert printed == ["True"]


def test_a_callback_can_terminate_its_pool(program):
    printed = program("""
        with jobctl.Job() as job:
            pool = job.mp_context().Pool(1)
            pool.apply_async(int, callback=lambda _: pool.terminate()).wait()
            pool.join()
            print(multiprocessing.active_children())
    """)
    assert printed == ["[]"]


@every_method
def test_terminate_signals_no_worker_that_has_exited(program, method):
    printed = program(f"""
        with jobctl.Job() as job:
            pool = job.mp_context({method!r}).Pool(1)
            (worker,) = multiprocessing.active_children()
            worker.terminate = lambda: print("signalled")
            pool.close()
            worker.join()
            pool.terminate()
            print(worker.exitcode)
    """)
    assert printed == ["0"]


def test_a_pool_reads_on_after_a_message_that_fails_cpythons_assertion():
    reader = mock.Mock()
    reader.recv_bytes.side_effect = [AssertionError, pickle.dumps("next")]
    assert killable_pool._receive(reader) == "next"


def test_a_job_that_closes_under_a_replacement_worker_raises_nothing(program):
    printed = program("""
        job = jobctl.Job()
        pool = job.mp_context().Pool(1, maxtasksperchild=1)
        assign = jobctl.Job.assign
        jobctl.Job.assign = lambda *args, **options: job.close() or assign(*args, **options)
        pool.apply_async(int)
        pool._worker_handler.join()
        pool.terminate()
        pool.join()
        print(job.closed)
    """)
    assert printed == ["True"]


@pytest.mark.parametrize("method", ["spawn"] if WINDOWS else ["spawn", "forkserver"])
def test_a_worker_is_in_the_job_before_it_imports_main(program, method):
    top = "if __name__ == '__mp_main__': print(tasks.is_in_a_job(), flush=True)"
    main = f"""
        with jobctl.Job(name=NAME) as job:
            multiprocessing.set_forkserver_preload([]) if {method == "forkserver"} else None
            worker = job.mp_context({method!r}).Process(target=int)
            worker.start()
            worker.join()
    """
    assert program(main, top) == ["True"]


@every_method
def test_a_subclass_of_the_contexts_process_is_in_the_job_too(program, method):
    top = f"""
job = jobctl.Job(name=NAME) if __name__ == '__main__' else None
context = job.mp_context({method!r}) if job else multiprocessing
class Mine(context.Process):
    def run(self):
        print(tasks.is_in_a_job())
"""
    main = """
        worker = Mine()
        worker.start()
        worker.join()
    """
    assert program(main, top) == ["True"]


def test_an_executor_keeps_its_job_alive_and_replaces_workers_inside_it(program):
    printed = program("""
        with jobctl.Job(name=NAME).executor(1, max_tasks_per_child=1) as pool:
            gc.collect()
            print(*(pool.submit(tasks.is_in_a_job).result() for _ in range(2)))
    """)
    assert printed == ["True", "True"]


@needs("enforcement")
def test_a_task_that_passes_the_limit_breaks_the_pool_and_names_memory(program):
    printed = program(f"""
        with jobctl.Job(memory="100Mi") as job, job.executor(2) as pool:
            error = pool.submit(tasks.overeat).exception({PATIENCE})
            print(type(error).__name__, error)
            try:
                pool.submit(int)
            except type(error) as again:
                print(again)
    """)
    assert printed[0] == "BrokenProcessPool"
    assert " ".join(printed).count("memory limit of 100Mi") == 2


def test_a_pool_broken_for_another_reason_does_not_blame_memory(program):
    printed = program(f"""
        with jobctl.Job() as job, job.executor(1) as pool:
            print(repr(pool.submit(os._exit, 1).exception({PATIENCE})))
    """)
    assert printed[0].startswith("BrokenProcessPool")
    assert "memory" not in printed


@needs("limits")
def test_an_executor_is_sized_by_the_cpu_cap():
    with jobctl.Job(cpu="250m") as job, job.executor() as pool:
        assert pool._max_workers == 1


def test_a_context_stays_in_its_job_and_leaves_the_default_method_unset(program):
    printed = program("""
        with jobctl.Job() as job:
            context = job.mp_context()
            print(context.get_context() is context, multiprocessing.get_start_method(True))
            print(context.get_context("spawn") is multiprocessing.get_context("spawn"))
    """)
    assert printed == ["True", "None", "False"]


def test_an_unknown_start_method_is_refused(job):
    with pytest.raises(ValueError, match="thread"):
        job.mp_context("thread")


def test_no_worker_starts_once_the_job_is_closed(job):
    worker = job.mp_context().Process(target=int)
    job.close()
    with pytest.raises(ValueError, match="closed"):
        worker.start()
    assert worker.pid is None
