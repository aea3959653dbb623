"""mp_context and executor. Each pool runs in a program of its own, as a user's would."""

import multiprocessing
import subprocess
import textwrap

import pytest

import jobctl
from tests.lane import has, needs
from tests.workloads import PATIENCE, PYTHON, WINDOWS

pytestmark = needs("jobs")

forks = pytest.mark.skipif(WINDOWS, reason="Windows has no fork")
every_method = pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())


@pytest.fixture
def program(tmp_path, name, monkeypatch):
    """Runs `main` under a __main__ guard, and returns what it printed."""
    monkeypatch.setenv("JOB_NAME", name)

    def run(main, top=""):
        file = tmp_path / "program.py"
        body = textwrap.indent(textwrap.dedent(main), "    ")
        # In this order, jobs close at exit before pools do.
        head = "import gc, multiprocessing.pool, os, signal, sys, threading, time, jobctl\n"
        head += "from tests.core import tasks"
        file.write_text(f"{head}\nNAME = {name!r}\n{top}\nif __name__ == '__main__':\n{body}")
        no_site = [] if has("standin") or has("posix") else ["-S"]
        done = subprocess.run([PYTHON, *no_site, file], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, ""), done.stderr
        return done.stdout.split()

    return run


@needs("listing")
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


def test_a_pool_terminates_after_a_callback_has_ended_its_thread(program):
    printed = program("""
        with jobctl.Job() as job, job.mp_context().Pool(1) as pool:
            pool.apply_async(int, callback=sys.exit)
            pool._result_handler.join()
        print(multiprocessing.active_children())
    """)
    assert printed == ["[]"]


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


@needs("listing")
@pytest.mark.parametrize("method", ["spawn"] if WINDOWS else ["spawn", "forkserver"])
def test_a_worker_is_in_the_job_before_it_imports_main(program, method):
    top = "if __name__ == '__mp_main__': print(tasks.is_in_a_job(), flush=True)"
    main = f"""
        with jobctl.Job(name=NAME) as job:
            worker = job.mp_context({method!r}).Process(target=int)
            worker.start()
            worker.join()
    """
    assert program(main, top) == ["True"]


@needs("listing")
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


@needs("listing")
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


# An executor whose workers are killed.

# Python warns of a fork beside threads, which these programs make on purpose.
QUIET_FORKS = "import warnings; warnings.filterwarnings('ignore', '.*multi-threaded')"


@pytest.mark.skipif(WINDOWS, reason="there the results have no lock, and come as whole messages")
@every_method
@pytest.mark.parametrize("kill", ["job.kill()", "job.close()", "jobctl.Job.open(NAME).kill()"])
def test_a_kill_in_the_middle_of_a_result_fails_the_future(program, method, kill):
    if "open" in kill and not has("kernel"):
        pytest.skip("needs kernel")
    printed = program(f"""
        with jobctl.Job(name=NAME) as job:
            with job.executor(1, mp_context=job.mp_context({method!r})) as pool:
                future = pool.submit(tasks.stall_while_answering)
                tasks.await_touch()
                {kill}
                print(tasks.raised(future.result))
    """)
    assert printed == ["BrokenProcessPool"]


@pytest.mark.parametrize("ending", ["pool.shutdown()", "pass"], ids=["shutdown", "exit"])
@pytest.mark.parametrize("dropped", [False, True], ids=["kept", "dropped"])
def test_a_kill_in_the_middle_of_an_argument_holds_nothing_up(program, ending, dropped):
    printed = program(f"""
        job = jobctl.Job()
        pool = job.executor(1)
        futures = [pool.submit(tasks.touch_and_sleep), pool.submit(len, bytes(2**22))]
        tasks.await_touch()
        reader = pool._call_queue._reader
        reader.poll(None)
        if os.name != "nt":
            os.dup(reader.fileno())  # As any fork would have.
        if {dropped}:
            pool = job.executor(1)
        job.kill()
        print(*(tasks.raised(future.result) for future in futures))
        {ending}
    """)
    assert printed == ["BrokenProcessPool"] * 2


@every_method
def test_a_kill_amid_large_messages_and_submissions_fails_every_future(program, method):
    printed = program(f"""
        sys.setswitchinterval(1e-5)
        with jobctl.Job() as job:
            for count in range(1, 4):
                with job.executor(2, mp_context=job.mp_context({method!r})) as pool:
                    futures = [pool.submit(bytes, bytes(2**22)) for _ in range(20)]
                    futures[count].result()
                    (killer := threading.Thread(target=job.kill)).start()
                    while not tasks.raised(lambda: futures.append(pool.submit(int))):
                        time.sleep(0.001)  # Without a pause, CPython's executor does nothing else.
                    killer.join()
                print(all(future.done() for future in futures), job.pids())
    """, QUIET_FORKS)  # fmt: skip
    assert printed == ["True", "[]"] * 3


def test_a_kill_fails_the_futures_behind_a_cancelled_one(program):
    printed = program("""
        import concurrent.futures
        with jobctl.Job() as job, job.executor(1) as pool:
            futures = [pool.submit(time.sleep, 600) for _ in range(9)]
            futures[7].cancel()
            job.kill()
            concurrent.futures.wait(futures)
            print(*(tasks.raised(future.result) for future in futures[7:]))
    """)
    assert printed == ["CancelledError", "BrokenProcessPool"]


def test_a_failed_futures_callback_is_told_that_it_cannot_submit(program):
    printed = program("""
        with jobctl.Job() as job, job.executor(1) as pool:
            future = pool.submit(time.sleep, 600)
            future.add_done_callback(lambda _: print(tasks.raised(pool.submit, int)))
            job.kill()
    """)
    assert printed == ["BrokenProcessPool"]


def test_a_kill_during_a_submit_misses_neither_its_future_nor_its_worker(program):
    printed = program("""
        with jobctl.Job() as job, job.executor(2, mp_context=job.mp_context("spawn")) as pool:
            first = pool.submit(time.sleep, 600)
            assign = jobctl.Job.assign
            def kill_then_assign(*args, **options):
                job.kill()
                tasks.raised(first.result, 0.5)  # The executor may notice, or may wait for us.
                assign(*args, **options)
            jobctl.Job.assign = kill_then_assign
            print(tasks.raised(pool.submit(time.sleep, 600).result))
            pool.shutdown()
            print(job.pids())
    """)
    assert printed == ["BrokenProcessPool", "[]"]


def test_the_death_of_the_newest_worker_alone_is_noticed(program):
    printed = program("""
        with jobctl.Job() as job, job.executor(2, mp_context=job.mp_context("spawn")) as pool:
            pool.submit(tasks.touch_and_sleep)
            tasks.await_touch()
            print(tasks.raised(pool.submit(os._exit, 1).result))
    """)
    assert printed == ["BrokenProcessPool"]


def test_a_job_that_closes_under_an_executors_replacement_worker_fails_its_futures(program):
    printed = program("""
        with jobctl.Job() as job, job.executor(1, max_tasks_per_child=1) as pool:
            pool.submit(tasks.await_touch)
            future = pool.submit(int)
            assign = jobctl.Job.assign
            jobctl.Job.assign = lambda *args, **options: job.close() or assign(*args, **options)
            threading.Thread(target=tasks.touch_and_sleep, daemon=True).start()
            print(tasks.raised(future.result))
    """)
    assert printed == ["BrokenProcessPool"]


@pytest.mark.skipif(WINDOWS, reason="there the results have no lock")
def test_a_worker_that_is_killed_as_it_retires_breaks_the_executor(program):
    printed = program("""
        with jobctl.Job() as job, job.executor(1, max_tasks_per_child=1) as pool:
            pool.submit(tasks.die_after_answering).result()
            print(tasks.raised(lambda: pool.submit(int).result()))
    """)
    assert printed == ["BrokenProcessPool"]


def test_workers_that_retire_do_not_disturb_the_large_results_of_others(program):
    printed = program("""
        with jobctl.Job() as job, job.executor(2, max_tasks_per_child=1) as pool:
            print(sum(map(len, pool.map(bytes, [2**24] * 4))))
    """)
    assert printed == [str(2**26)]


@every_method
def test_a_worker_that_dies_before_it_has_read_large_arguments_has_an_exit_code(program, method):
    top = "if __name__ == '__mp_main__': os._exit(3)"
    main = f"""
        with jobctl.Job() as job:
            worker = job.mp_context({method!r}).Process(target=len, args=[bytes(2**22)])
            worker.start()
            worker.join()
            print(worker.exitcode)
    """
    assert program(main, top) == ["0" if method == "fork" else "3"]


# The host's own multiprocessing.


@every_method
def test_starting_a_worker_leaves_the_default_method_unset(program, method):
    printed = program(f"""
        with jobctl.Job() as job, job.mp_context({method!r}).Pool(1):
            print(multiprocessing.get_start_method(allow_none=True))
    """)
    assert printed == ["None"]


@needs("listing")
@forks
def test_preloaded_modules_are_imported_in_the_job_and_the_hosts_server_is_untouched(
    program, tmp_path, monkeypatch
):
    code = "from tests.core import tasks; print(tasks.is_in_a_job(), flush=True)"
    (tmp_path / "preloaded.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    printed = program("""
        multiprocessing.set_forkserver_preload(["preloaded", "no_such_module"])
        with jobctl.Job(name=NAME) as job:
            for context in job.mp_context("forkserver"), multiprocessing.get_context("forkserver"):
                with context.Pool(1) as pool:
                    print(pool.apply(tasks.has_imported, ["preloaded"]), flush=True)
    """)
    assert printed == ["True", "True", "False", "True"]


# Forks.


@needs("listing")
@forks
@every_method
def test_an_inherited_context_starts_workers_in_the_job(program, method):
    main = f"""
        def use():
            with context.Pool(1) as pool:
                print(pool.apply(tasks.is_in_a_job), flush=True)
        with jobctl.Job(name=NAME) as job:
            context = job.mp_context({method!r})
            use()
            tasks.in_a_fork(use)
            use()
    """
    assert program(main, QUIET_FORKS) == ["True"] * 3


@forks
@pytest.mark.parametrize(
    ("make", "call"),
    [
        ("job.executor(1)", "pool.submit(int).result()"),
        ("job.mp_context().Pool(1)", "pool.apply(int)"),
    ],
    ids=["executor", "Pool"],
)
def test_an_inherited_pool_refuses_work_and_is_not_the_childs_to_end(program, make, call):
    main = f"""
        def misuse():
            global pool
            warnings.simplefilter("error")
            print(tasks.raised(lambda: {call}))
            pool.__exit__(None, None, None)
            del pool
            gc.collect()
        with jobctl.Job() as job:
            pool = {make}
            {call}
            tasks.in_a_fork(misuse)
            with pool:
                print({call})
    """
    assert program(main, QUIET_FORKS) == ["RuntimeError", "0"]


@forks
def test_an_executors_own_forked_worker_cannot_block_on_it(program):
    top = "def misuse(): return pool.shutdown(), tasks.raised(pool.submit, int)"
    main = """
        with jobctl.Job() as job, job.executor(1, mp_context=job.mp_context("fork")) as pool:
            print(*pool.submit(misuse).result())
    """
    assert program(main, f"{QUIET_FORKS}\n{top}") == ["None", "RuntimeError"]


# Starts that fail.


@needs("listing")
@every_method
def test_an_exception_at_any_step_of_a_start_leaves_no_worker_waiting(program, method):
    # A signal handler raises where a call returns.
    main = f"""
        def raise_at(step):
            def hook(frame, event, _):
                nonlocal step
                file = os.path.basename(frame.f_code.co_filename)
                is_ours = "workers" in file or file.startswith("popen")
                is_ours |= os.name == "nt" and file == "steps.py"  # There a start is a step.
                if os.getpid() == parent and is_ours and event == "c_return":
                    if (step := step - 1) < 0:
                        raise KeyboardInterrupt
            sys.setprofile(hook)
        parent = os.getpid()
        with jobctl.Job(name=NAME) as job:
            context = job.mp_context({method!r})
            for step in range(1000):
                worker = context.Process(target=report)
                raise_at(step)
                error = tasks.raised(worker.start)
                sys.setprofile(None)
                if error != "KeyboardInterrupt":
                    break
            worker.join()
            print(error, step > 3, job.wait({PATIENCE}))
    """
    # Standard output does not end, and so neither does the test, while a worker waits anywhere.
    top = f"{QUIET_FORKS}\ndef report(): assert tasks.is_in_a_job()"
    assert program(main, top) == ["None", "True", "True"]


@every_method
def test_a_worker_that_cannot_be_assigned_is_gone_and_has_run_nothing(program, method):
    top = "if __name__ == '__mp_main__': print('imported', flush=True)"
    main = f"""
        def refuse(job, pid, **options):
            pids.append(pid)
            raise KeyboardInterrupt
        pids, jobctl.Job.assign = [], refuse
        with jobctl.Job() as job:
            worker = job.mp_context({method!r}).Process(target=print, args=["ran"])
            print(tasks.raised(worker.start), os.name == "nt" or tasks.raised(os.kill, *pids, 0))
    """
    assert program(main, top) == ["KeyboardInterrupt", "True" if WINDOWS else "ProcessLookupError"]


@pytest.mark.skipif(WINDOWS, reason="Windows has no limit to set")
@every_method
def test_running_out_of_descriptors_fails_one_submit_and_leaks_nothing(program, method):
    main = f"""
        import errno, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        def take_all():
            while not tasks.raised(lambda: taken.append(os.open(os.devnull, os.O_RDONLY))):
                pass
        with jobctl.Job() as job, job.executor(1, mp_context=job.mp_context({method!r})) as pool:
            with job.mp_context({method!r}).Pool(1):  # Everything is imported after this.
                taken = []
            for spare in range(100):
                take_all()
                count = len(taken)
                for _ in range(spare):
                    os.close(taken.pop())
                try:
                    pool.submit(print, "ran", flush=True).result()
                    break
                except OSError as error:
                    assert error.errno == errno.EMFILE, error
                    take_all()
                    assert len(taken) >= count
            for fd in taken:
                os.close(fd)
    """
    assert program(main, QUIET_FORKS) == ["ran"]


@forks
def test_an_executor_that_could_fork_only_some_workers_does_not_hold_up_the_exit(program):
    main = """
        job = jobctl.Job()
        pool = job.executor(2, mp_context=job.mp_context("fork"))
        assign = jobctl.Job.assign
        def assign_once(*args, **options):
            jobctl.Job.assign = lambda *args, **options: os.close(-1)
            assign(*args, **options)
        jobctl.Job.assign = assign_once
        print(tasks.raised(pool.submit, int), tasks.raised(pool.submit, int), job.pids())
    """
    assert program(main, QUIET_FORKS) == ["OSError", "BrokenProcessPool", "[]"]


@needs("listing")
@pytest.mark.skipif(WINDOWS, reason="it counts descriptors")
@every_method
def test_a_pool_and_an_executor_that_have_ended_hold_no_descriptors(program, method):
    printed = program(f"""
        def use():
            with context.Pool(1) as pool, job.executor(1, mp_context=context) as executor:
                pool.apply(int), executor.submit(int).result()
        def count():
            return min(len(os.listdir("/dev/fd")) for _ in range(100))  # A watch opens some.
        gc.disable()
        with jobctl.Job() as job:
            context = job.mp_context({method!r})
            use()
            before = count()
            use()
            print(count() - before)
    """, QUIET_FORKS)  # fmt: skip
    assert printed == ["0"]
