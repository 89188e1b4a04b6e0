"""Changes to a registry, in a process that dies at a chosen moment. Quick to import."""

import os
import signal
import sys
from itertools import count

from onnxsmith.registry.records import Policy
from onnxsmith.registry.registry import Registry, Why

WHY = Why("a test", "")
TOUCH_THE_DISK = {"execute", "mkdir", "rename", "unlink", "rmdir", "chmod", "fsync", "sendfile"}


def publish(registry, bundle):
    with registry.shelf.arriving(bundle) as copy:
        registry.publish("m", copy, "", WHY)


CHANGES = {
    "first": publish,
    "publish": publish,
    "promote": lambda registry, _: registry.promote("m", 3, WHY),
    "canary": lambda registry, _: registry.roll_out("m", 3, "canary", 0.1, Policy(), WHY),
    "rollback": lambda registry, _: registry.rollback("m", WHY),
    "retire": lambda registry, _: registry.retire("m", 1, 3, WHY),
    "prune": lambda registry, _: registry.prune(),
}


def change_until(moment, change, folder, bundle):
    """A moment lies just after a call that may have written something."""
    moments = count()

    def watch(frame, event, function):
        is_one = event == "c_return" and function.__name__ in TOUCH_THE_DISK
        if is_one and next(moments) == moment:
            signal.raise_signal(signal.SIGKILL)

    sys.setprofile(watch)
    CHANGES[change](Registry(folder), bundle)
    os._exit(0)
