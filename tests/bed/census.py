"""A pytest plugin that lists each collected test with the facts that it needs and its lines."""

import inspect
import json
from pathlib import Path

FIXTURE_FACTS = {"standin": "standin", "login": "systemd"}  # These fixtures skip without the fact.


def pytest_addoption(parser):
    parser.addoption("--census", help="the file to write")


def pytest_collection_finish(session):
    census = {}
    for item in session.items:
        needs = [fact for mark in item.iter_markers("needs") for fact in mark.args]
        needs += [fact for fixture, fact in FIXTURE_FACTS.items() if fixture in item.fixturenames]
        lines, first = inspect.getsourcelines(item.function)
        census[item.nodeid] = {"needs": needs, "lines": [first, first + len(lines)]}
    Path(session.config.getoption("census")).write_text(json.dumps(census))
