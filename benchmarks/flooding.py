"""Keeping both ends of a flood, against throwing it away: python -m benchmarks.flooding [BYTES]"""

import subprocess
import sys

import jobctl
from benchmarks.timing import best_times, row, statement


def main(size: int = 10**9) -> None:
    command = ["head", "-c", str(size), "/dev/zero"]

    def keep(text: bool) -> None:
        assert jobctl.run(command, max_output=100_000, keep="both", text=text).truncated

    def discard(text: bool) -> None:
        jobctl.run(command, on_output=lambda stream, chunk: None, text=text)

    def read() -> None:
        with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as process:
            while process.stdout.read(1 << 16):
                pass

    names = {"keep": keep, "discard": discard, "read": read}
    codes = "keep(False)", "discard(False)", "keep(True)", "discard(True)", "read()"
    times = best_times(*(statement(code, **names) for code in codes), rounds=5)
    work = f'{size / 1e9:g} GB of output with `keep="both"`'
    row(work, "discarding it through `on_output`", *times[:2])
    row("The same as text", "discarding it through `on_output`", *times[2:4])
    row(work, "a loop that reads a `Popen`'s pipe", times[0], times[4])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
