"""Run a command under limits, and end whatever it leaves behind.

Exits with the command's code, or 137 out of memory, 124 timed out, 125 jobctl failed,
126 the command cannot be run, 127 it was not found.
"""

import argparse
import errno
import os

from .. import Job, Resources, RunResult
from . import console, summary
from .arguments import Parser, count, seconds
from .delegation import restart_if_needed

FAILURE = 125
_LIMIT_CODES = {"oom": 137, "timeout": 124, "cpu_timeout": 124}
_START_CODES = {errno.ENOENT: 127, errno.ENOTDIR: 126, errno.EACCES: 126, errno.ENOEXEC: 126}


def main(argv: list[str]) -> int:
    options = _parse(argv)
    with _make_job(options) as job:
        limits = job.limits
        try:
            result = job.run(
                options.command,
                timeout=options.timeout,
                cpu_timeout=options.cpu_timeout,
                close_fds=False,  # make's jobserver and a shell's <(...) are descriptors too.
            )
        except OSError as error:
            if error.errno not in _START_CODES or error.filename not in (None, options.command[0]):
                raise
            console.say(f"cannot run {options.command[0]!r}: {error.strerror}")
            return _START_CODES[error.errno]

    if options.json:
        console.to_stderr(console.to_json(summary.as_dict(result, limits)))
    elif not options.quiet:
        console.say(summary.as_line(result, limits, options.timeout, options.cpu_timeout))
    if options.report:
        with open(options.report, "w", encoding="utf-8") as file:
            print(console.to_json(summary.as_dict(result, limits)), file=file)
    return _exit_code(result)


def _parse(argv: list[str]) -> argparse.Namespace:
    usage = "%(prog)s [OPTION ...] -- COMMAND [ARGUMENT ...]"
    parser = Parser("run", usage=usage, description=__doc__, mistake_code=FAILURE)
    parser.add_limits()
    add = parser.add_argument
    add("--max-pids", type=count, metavar="N", help="processes on Windows, threads on Linux")
    add("-f", "--file", help="take limits from a Kubernetes resources: block, in YAML or JSON")
    add("--timeout", type=seconds, metavar="SECONDS", help="of wall time")
    add("--cpu-timeout", type=seconds, metavar="SECONDS", help="of the whole tree's CPU time")
    add("--name", help="a name by which other commands can find the job")
    add("--best-effort", action="store_true", help="run even if a limit cannot be enforced")
    add("--report", type=_output_file, metavar="FILE", help="write the result there as JSON")
    style = parser.add_mutually_exclusive_group().add_argument
    style("--quiet", action="store_true", help="print no summary")
    style("--json", action="store_true", help="print the summary as JSON")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    options = parser.parse_args(argv)
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command:
        parser.error("give a command to run, after --")
    if options.file is not None and (options.cpu or options.memory):
        parser.error("give either -f, or --cpu and --memory")
    return options


def _output_file(path: str) -> str:
    """Checked now, so that a slip in its name does not cost a long run."""
    folder = os.path.dirname(path) or os.curdir
    if os.path.exists(path):
        writable = not os.path.isdir(path) and os.access(path, os.W_OK)
    else:
        writable = bool(path) and os.path.isdir(folder) and os.access(folder, os.W_OK)
    if not writable:
        raise argparse.ArgumentTypeError(f"cannot write to {path!r}")
    return path


def _make_job(options: argparse.Namespace) -> Job:
    with restart_if_needed():
        resources = None
        if options.file is not None:
            if not os.path.isfile(options.file) and os.path.exists(options.file):
                Job().close()  # A pipe can be read only once, so any restart has to come first.
            resources = _read_resources(options.file)
        return Job(
            cpu=options.cpu,
            memory=options.memory,
            resources=resources,
            max_pids=options.max_pids,
            name=options.name,
            best_effort=options.best_effort,
        )


def _read_resources(path: str) -> Resources:
    from ..scheduler._documents import read_documents

    documents = read_documents(path)
    if len(documents) != 1:
        raise ValueError(f"{path}: expected one resources: block, not {len(documents)} documents")
    try:
        return Resources.from_mapping(documents[0])
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def _exit_code(result: RunResult) -> int:
    return _LIMIT_CODES.get(result.reason, console.shell_code(result.returncode))
