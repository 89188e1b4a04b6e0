"""Lines of code that load a bundle's winner."""

import json
from functools import partial

from onnxsmith.bundle.manifest import Manifest, Variant
from onnxsmith.kernels.building import LIBRARY

_literal = partial(json.dumps, ensure_ascii=False)  # a string in C++ too


def python_lines(manifest: Manifest, folder: str) -> list[str]:
    feed = ", ".join(f"{port.name!r}: ..." for port in manifest.signature.inputs)
    use = f"outputs = session.run(None, {{{feed}}})"
    if manifest.is_language_model:
        use = 'text = session.generate("Hello!").read()'
    return ["import onnxsmith", f"session = onnxsmith.load({folder!r})", use]


def cpp_lines(variant: Variant, folder: str) -> list[str]:
    """Empty for an accelerator, whose set-up is its vendor's, and for a decoder."""
    if variant.recipe.device != "cpu" or variant.recipe.is_decoder:
        return []
    graph = _literal(f"{folder}/{variant.graph}")
    write = _open_vino if variant.recipe.engine == "openvino" else _onnx_runtime
    return write(variant, graph)


def _onnx_runtime(variant: Variant, graph: str) -> list[str]:
    lines = ["#include <onnxruntime_cxx_api.h>", "Ort::Env environment;"]
    lines.append("Ort::SessionOptions options;")
    for name, value in variant.settings.items():
        if name == "intra_op_num_threads":
            lines.append(f"options.SetIntraOpNumThreads({value});")
        elif name == "custom_ops_library":
            lines.append(f"options.RegisterCustomOpsLibrary({_literal(LIBRARY.name)});")
        elif name == "enable_cpu_mem_arena":
            lines.append("options.DisableCpuMemArena();")
        elif name == "enable_mem_pattern":
            lines.append("options.DisableMemPattern();")
        elif name != "provider":
            lines.append(f"options.AddConfigEntry({_literal(name)}, {_literal(value)});")
    return [*lines, f"Ort::Session session(environment, ORT_TSTR({graph}), options);"]


def _open_vino(variant: Variant, graph: str) -> list[str]:
    lines = ["#include <openvino/openvino.hpp>", "ov::Core core;"]
    lines.append(f"auto model = core.read_model({graph});")
    if shapes := variant.recipe.shapes:
        lines.append("std::map<std::string, ov::PartialShape> shapes;")
        lines += [
            f"shapes[{_literal(name)}] = ov::Shape{{{', '.join(map(str, shape))}}};"
            for name, shape in shapes.items()
        ]
        lines.append("model->reshape(shapes);")
    lines.append("ov::AnyMap settings;")
    lines += [f"settings[{_literal(n)}] = {_literal(v)};" for n, v in variant.settings.items()]
    return [*lines, 'auto compiled = core.compile_model(model, "CPU", settings);']
