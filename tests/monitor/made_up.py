"""Recordings of samples that no kernel gave, for histories too long or too odd to wait for."""

from jobctl import monitor
from jobctl.monitor._samples import Sample
from tests.workloads import MI


def phase(count, cores=0.5, mebibytes=100, processes=1, **rest):
    memory = None if mebibytes is None else int(mebibytes * MI)
    return [Sample(0, cores, memory, processes, **rest)] * count


def recording_of(*phases, interval=0.1, name=None, processors=8):
    recording = monitor.Recording()
    recording._name, recording._processors = name, processors
    samples = (sample for samples in phases for sample in samples)
    for tick, sample in enumerate(samples, 1):
        recording._add(sample._replace(seconds=tick * interval))
    return recording
