"""An isolator that package.py installs under the name jobctl_licences."""

import contextlib
import queue

from jobctl.scheduler import Isolator

LICENCE = "example.com/licence"


class Licences(Isolator):
    name = "licences"
    enforces = (LICENCE,)

    def __init__(self):
        self.free, self.held = queue.SimpleQueue(), {}
        self.free.put("the-only-key")

    def resources(self):
        return {LICENCE: 1}

    @contextlib.contextmanager
    def isolate(self, job, resources):
        keys = self.held[job] = [self.free.get_nowait()] if resources.limits.get(LICENCE) else []
        yield {"LICENCE_KEY": ",".join(keys)}
        for key in self.held.pop(job):
            self.free.put(key)

    def statistics(self, job):
        return {"licences_held": len(self.held[job])}
