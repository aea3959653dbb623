"""Fuzz the readers of Mesos's --resources and of JSON manifests. This is not part of CI.

    pip install atheris
    python -m tests.fuzz.mesos resources -max_total_time=60
    python -m tests.fuzz.mesos manifest -max_total_time=60

Anything but a ValueError is a finding, and so is an input that takes seconds.
"""

import contextlib
import json
import sys
import tempfile
import warnings
from pathlib import Path

import atheris
import yaml

with atheris.instrument_imports(include=["jobctl"]):
    from jobctl.scheduler import Scheduler, load_manifest
    from jobctl.scheduler._manifest.blocks import choose_block
    from jobctl.scheduler._manifest.documents import read_file
    from jobctl.scheduler._mesos import parse_resources

DATA = Path(__file__).parent.parent / "data"
SAMPLES = [
    {
        "kind": "List",
        "items": list(filter(None, yaml.safe_load_all((DATA / "team.yaml").read_bytes()))),
    },
    yaml.safe_load((DATA / "values.yaml").read_bytes()),
]
RESOURCES = [
    "cpus(a):3.5;mem:2e3;ports:[1-9,20-29];bugs:{a,b};gpus:1;disk:0.5",
    '[{"name":"cpus","type":"SCALAR","scalar":{"value":1.5}},'
    '{"name":"p","type":"RANGES","ranges":{"range":[{"begin":1,"end":2}]}},'
    '{"name":"s","type":"SET","set":{"item":["a"]}}]',
]
VALUES = [None, True, 0, -1, 1.5, 10**400, float("nan"), "", "1e999", "$(", "\ud800", "\0", [], {}]
VALUES += ["Pod", "Job", "PodList", "Indexed", "Always", [None], [[]], {"cpu": 1}, {"cpu": []}]
KEYS = """
    kind items spec name generateName resources claims limits requests env envFrom valueFrom min max
    maxLimitRequestRatio replicas completionMode activeDeadlineSeconds restartPolicy workingDir
    scopes suspend hugepages-2Mi a.io/b requests.a.io/b cpu pods
""".split()  # noqa: SIM905


def fuzz_resources(data):
    with contextlib.suppress(ValueError):
        amounts = parse_resources(data.decode("utf-8", "surrogateescape"))
        assert all(amount >= 0 for amount in amounts.values())


def fuzz_manifest(data):
    """Random bytes are seldom JSON, so most inputs are read as a list of edits to a sample."""
    source = atheris.FuzzedDataProvider(data[1:])
    if data[:1] != b"{":
        document = json.loads(json.dumps(source.PickValueInList(SAMPLES)))
        for _ in range(source.ConsumeIntInRange(1, 4)):
            _edit(document, source)
        data = json.dumps(document).encode()
    FILE.write_bytes(data)
    with contextlib.suppress(ValueError):
        choose_block(read_file(FILE), source.PickValueInList([None, "work", "proxy"]))
    try:
        manifest = load_manifest(FILE)
    except ValueError as error:
        assert str(error).startswith(f"{FILE}: ")
    else:
        Scheduler(isolation="", quotas=manifest.quotas)


def _edit(document, source):
    places = [document]
    for place in places:
        children = place.values() if isinstance(place, dict) else place
        places += [child for child in children if isinstance(child, (dict, list)) and child]
    place = source.PickValueInList(places)
    if isinstance(place, list):
        key = source.ConsumeIntInRange(0, len(place) - 1)
    else:
        key = source.PickValueInList(list(place) if source.ConsumeBool() else KEYS)
    choices = source.PickValueInList([VALUES, places, [source.ConsumeUnicode(8)]])
    place[key] = json.loads(json.dumps(source.PickValueInList(choices)))


if __name__ == "__main__":
    target = {"resources": fuzz_resources, "manifest": fuzz_manifest}[sys.argv.pop(1)]
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        FILE, corpus = Path(folder, "input.json"), Path(folder, "corpus")
        corpus.mkdir()
        for index, seed in enumerate([*RESOURCES, *map(json.dumps, SAMPLES)]):
            (corpus / str(index)).write_text(seed)
        atheris.Setup([*sys.argv, "-timeout=5", f"-artifact_prefix={folder}/", str(corpus)], target)
        atheris.Fuzz()
