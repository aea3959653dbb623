"""End every process of a named job."""

from .. import Job
from .arguments import Parser


def main(argv: list[str]) -> int:
    parser = Parser("kill", description=__doc__)
    parser.add_argument("name", metavar="NAME")
    with Job.open(parser.parse_args(argv).name) as job:
        job.kill()
    return 0
