"""Show what this host can enforce, and how to get the rest.

Exits with 1 unless both CPU and memory can be capped.
"""

from .. import capabilities
from . import console
from .arguments import Parser


def main(argv: list[str]) -> int:
    parser = Parser("doctor", description=__doc__)
    parser.add_json()
    options = parser.parse_args(argv)

    found = dict(capabilities())
    if options.json:
        print(console.to_json(found))
    else:
        explained: dict[str | None, str] = {}  # One cause often takes everything away.
        for name, capability in found.items():
            first = explained.setdefault(capability.reason, name)
            reason = capability.reason if first == name else f"see {first}"
            print(f"{name:<14}{'yes' if capability.available else f'no: {reason}'}")
        if any("systemd-run" in (reason or "") for reason in explained):
            print("jobctl's own commands start themselves through systemd-run when they need to.")
    return 0 if found["cpu_limit"].available and found["memory_limit"].available else 1
