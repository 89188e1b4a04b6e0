"""Read the file that ONNX Runtime's profiler writes."""

import json
import statistics
from collections import defaultdict
from pathlib import Path

from onnxsmith.engines.base import Kernel

_KERNEL_EVENT = "_kernel_time"


def traced_kernels(trace: Path) -> list[Kernel]:
    microseconds = defaultdict(list)
    for event in json.loads(trace.read_bytes()):
        if event["name"].endswith(_KERNEL_EVENT):
            name = event["name"].removesuffix(_KERNEL_EVENT)
            microseconds[name, event["args"]["op_name"]].append(event["dur"])
    return [Kernel(*key, statistics.median(times) / 1e6) for key, times in microseconds.items()]
