"""Run as a script by another Python, which may be old and has only ONNX Runtime and NumPy.

For each line on its input it answers `feed.npz` with `answer.npz`, and replies with a line of JSON.
"""

from __future__ import annotations

import json
import os
import sys
from typing import Any


def main(graph: str, folder: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def reply(**fields: Any) -> None:
        print(json.dumps(fields, default=lambda array: array.tolist()), file=replies, flush=True)

    try:
        import numpy as np
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        reply(version=onnxruntime.__version__)
        session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
        for line in sys.stdin:
            with np.load(folder + "/feed.npz") as saved:
                arrays = [saved[f"arr_{index}"] for index in range(len(saved.files))]
            arrays = [a.astype(object) if a.dtype.kind == "U" else a for a in arrays]
            outputs = session.run(
                None, {name: arrays[i] for i, name in enumerate(json.loads(line))}
            )
            tensors: dict[str, Any] = {
                str(index): output.astype(str) if output.dtype == object else output
                for index, output in enumerate(outputs)
                if isinstance(output, np.ndarray)
            }
            np.savez(folder + "/answer.npz", **tensors)
            reply(others=[None if str(i) in tensors else _plain(o) for i, o in enumerate(outputs)])
    except Exception as error:  # the engine raises its own types
        reply(error=f"{type(error).__name__}: {error}")


def _plain(value: Any) -> Any:
    """A map as its values in the order of its keys, which JSON would turn into text."""
    if isinstance(value, dict):
        return [value[key] for key in sorted(value)]
    return [_plain(item) for item in value] if isinstance(value, list) else value


if __name__ == "__main__":
    main(*sys.argv[1:])
