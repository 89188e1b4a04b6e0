"""Say which extra to install, before an import would fail for the lack of it."""

import importlib.util

from onnxsmith.errors import InputError


def require_extra(name: str, *packages: str) -> None:
    if missing := [package for package in packages if not importlib.util.find_spec(package)]:
        raise InputError(
            f"{name}: is a PyTorch model, and exporting it needs {' and '.join(missing)}. "
            "Install onnxsmith with its torch extra, as in `pip install '.[torch]'`."
        )


def require_llm_extra(name: str) -> None:
    packages = ("onnxruntime_genai", "torch", "transformers")
    if not all(map(importlib.util.find_spec, packages)):
        raise InputError(
            f"{name}: is a language model. Install onnxsmith with its llm extra, as in "
            "`pip install '.[llm]'`."
        )
