"""The lines of C++ that load a graph on each engine, with a variant's settings."""

import json
from functools import partial

from onnxsmith.kernels.building import LIBRARY
from onnxsmith.model.signature import Shapes

_literal = partial(json.dumps, ensure_ascii=False)  # a string in C++ too


def onnx_runtime(graph: str, settings: dict[str, str], shapes: Shapes | None) -> list[str]:
    lines = ["#include <onnxruntime_cxx_api.h>", "Ort::Env environment;"]
    lines.append("Ort::SessionOptions options;")
    for name, value in settings.items():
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
    return [*lines, f"Ort::Session session(environment, ORT_TSTR({_literal(graph)}), options);"]


def open_vino(graph: str, settings: dict[str, str], shapes: Shapes | None) -> list[str]:
    lines = ["#include <openvino/openvino.hpp>", "ov::Core core;"]
    lines.append(f"auto model = core.read_model({_literal(graph)});")
    if shapes:
        lines.append("std::map<std::string, ov::PartialShape> shapes;")
        lines += [
            f"shapes[{_literal(name)}] = ov::Shape{{{', '.join(map(str, shape))}}};"
            for name, shape in shapes.items()
        ]
        lines.append("model->reshape(shapes);")
    lines.append("ov::AnyMap settings;")
    lines += [f"settings[{_literal(n)}] = {_literal(v)};" for n, v in settings.items()]
    return [*lines, 'auto compiled = core.compile_model(model, "CPU", settings);']
