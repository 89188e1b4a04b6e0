"""Turn a trained model into the fastest artifact that stays within an accuracy budget."""

from importlib import import_module
from typing import TYPE_CHECKING

from onnxsmith import release, telemetry
from onnxsmith.errors import BundleError, InputError, OnnxsmithError, OnnxsmithWarning

if TYPE_CHECKING:
    from onnxsmith.bundle.loading import load
    from onnxsmith.bundle.session import Session
    from onnxsmith.bundle.summary import Bundle
    from onnxsmith.tasks.language.replies import Reply
    from onnxsmith.workflows.bench import bench
    from onnxsmith.workflows.compare import compare
    from onnxsmith.workflows.compile import compile
    from onnxsmith.workflows.export import export
    from onnxsmith.workflows.inspect import inspect
    from onnxsmith.workflows.optimize import optimize
    from onnxsmith.workflows.recommend import recommend

__version__ = release.VERSION
__all__ = [
    "Bundle",
    "BundleError",
    "InputError",
    "OnnxsmithError",
    "OnnxsmithWarning",
    "Reply",
    "Session",
    "bench",
    "compare",
    "compile",
    "export",
    "inspect",
    "load",
    "optimize",
    "recommend",
]

telemetry.switch_off()

# Imported on first use, so that a service which only loads bundles never pays for the search.
_LAZY = {
    "Bundle": "onnxsmith.bundle.summary",
    "Reply": "onnxsmith.tasks.language.replies",
    "Session": "onnxsmith.bundle.session",
    "bench": "onnxsmith.workflows.bench",
    "compare": "onnxsmith.workflows.compare",
    "compile": "onnxsmith.workflows.compile",
    "export": "onnxsmith.workflows.export",
    "inspect": "onnxsmith.workflows.inspect",
    "load": "onnxsmith.bundle.loading",
    "optimize": "onnxsmith.workflows.optimize",
    "recommend": "onnxsmith.workflows.recommend",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'onnxsmith' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
