"""A scheduler made of jobs, a watcher and asyncio, which resizes its tasks as they run."""

import asyncio
import sys

import jobctl

MI = 2**20
QUICK = ["cmd", "/c", "exit"] if sys.platform == "win32" else ["true"]
GROWS = [sys.executable, "-c", "import time; a = b'x' * (70 << 20); time.sleep(3); b = a + a"]
GREEDY = [sys.executable, "-c", "b'x' * (900 << 20)"]
running: dict[jobctl.Job, float] = {}  # Each job's CPU seconds so far.


async def execute(number, command, slots, watcher):
    async with slots:
        with jobctl.Job(cpu=1, memory="100Mi", name=f"example-{number}") as job:
            watcher.add(job)
            running[job] = 0
            try:
                return await job.run_async(command, timeout=120)
            finally:
                del running[job]


async def poll():
    sample = jobctl.Accounting(memory=True)
    while True:
        for job in running:
            running[job] = job.query_accounting(into=sample).cpu_seconds
            if (sample.charged_bytes or 0) <= 60 * MI:
                continue
            memory = job.query_memory()  # Slower, but it leaves out file cache.
            if memory.limit_bytes == 100 * MI and memory.required_bytes > 60 * MI:
                job.set_memory_limit("400Mi")
                print(job.name, "now has", job.limits.memory)
        await asyncio.sleep(0.1)


async def report(watcher):
    async for event in watcher:
        if event.kind == "memory_limit":
            print(event.job.name, "ran out of memory")


async def main(commands):
    slots = asyncio.Semaphore(8)
    async with asyncio.TaskGroup() as tasks:
        with jobctl.Watcher() as watcher:
            tasks.create_task(report(watcher))
            polling = tasks.create_task(poll())
            runs = [execute(*numbered, slots, watcher) for numbered in enumerate(commands)]
            results = await asyncio.gather(*runs)
            polling.cancel()
    print(sum(result.reason == "exited" for result in results), "of", len(results), "exited")


if __name__ == "__main__":
    asyncio.run(main([GROWS, GREEDY, *[QUICK] * 198]))

SERVER = [sys.executable, "-c", "import time; time.sleep(600)"]


async def share():
    async with (
        jobctl.Job(cpu=1, memory="1Gi", grace=5) as urgent,
        jobctl.Job(cpu=1, memory="1Gi", grace=5, priority="low") as batch,
    ):
        tasks = [jobctl.Job(parent=batch, cpu="500m", memory="256Mi") for _ in range(3)]
        servers = [await task.create_subprocess_exec(*SERVER) for task in tasks]

        batch.suspend()
        result = await jobctl.run_async(QUICK, parent=urgent)
        batch.resume()
        print("urgent work", result.reason)
    # Leaving the block asked each server to stop, and closed the tasks' jobs.
    print("servers ended with", [await server.wait() for server in servers])


if __name__ == "__main__":
    asyncio.run(share())
