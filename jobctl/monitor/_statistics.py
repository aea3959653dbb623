"""A job's figures under the names that Mesos gives them."""

import errno
import time

from .. import Job


def statistics(job: Job) -> dict[str, float]:
    """The ``statistics`` object of Mesos's endpoint. Unknown figures are left out."""
    check_job(job)
    timestamp = time.time()
    cpu, memory, cap = job.query_accounting(), job.query_memory(), job.limits.cpu
    figures = {
        "timestamp": timestamp,
        "processes": len(job.pids()),
        "cpus_user_time_secs": cpu.user_seconds,
        "cpus_system_time_secs": cpu.system_seconds,
        "cpus_limit": None if cap is None else float(cap),
        "cpus_nr_periods": cpu.periods,
        "cpus_nr_throttled": cpu.throttled_periods,
        "cpus_throttled_time_secs": cpu.throttled_seconds,
        "mem_limit_bytes": memory.limit_bytes,
        "mem_soft_limit_bytes": memory.soft_limit_bytes,
        "mem_total_bytes": memory.total_bytes,
        "mem_total_memsw_bytes": memory.total_memsw_bytes,
        "mem_rss_bytes": memory.rss_bytes,
        "mem_cache_bytes": memory.cache_bytes,
        "mem_mapped_file_bytes": memory.mapped_file_bytes,
        "mem_swap_bytes": memory.swap_bytes,
    }
    return {name: figure for name, figure in figures.items() if figure is not None}


def check_job(job: object) -> None:
    if not isinstance(job, Job):
        hint = " To find one by its name, use Job.open(name)." if isinstance(job, str) else ""
        raise TypeError(f"expected a Job, not {type(job).__name__}.{hint}")


def is_gone(job: Job, error: Exception) -> bool:
    """Whether a query failed because the job was closed, by us or by its owner."""
    return job.closed or (isinstance(error, OSError) and error.errno == errno.ENODEV)
