"""What is known of the common execution providers. One that is not listed gets FP32 and FP16."""

import json
from dataclasses import dataclass, field

_NVIDIA, _AMD = 0x10DE, 0x1002
_AS_THE_GRAPH_SAYS = {"EXECUTION_MODE_HINT": "ACCURACY"}
_SYMMETRIC = ("int8-symmetric",)


@dataclass(frozen=True)
class Known:
    needs: str = "its hardware and driver"
    build: str | None = None  # the package that takes onnxruntime's place
    plugin: str | None = None  # or the one that goes beside it
    system: str | None = None
    # Of a provider that does not list its devices:
    kind: str = "CPU"
    vendor: int | None = None
    int8: tuple[str, ...] = ()  # the families of quantizers whose graphs it has kernels for
    options: dict[str, str] = field(default_factory=dict)
    options_for: dict[str, dict[str, str]] = field(default_factory=dict)  # by precision
    runs_alone: bool = False  # its sessions share an unguarded queue or allocator
    plans_memory: bool = True  # it supports ONNX Runtime's memory patterns
    needs_fixed_shapes: bool = False  # it takes no node of a graph with dynamic axes
    profile_option: str | None = None  # without it, each new shape would be compiled in a call


KNOWN = {
    "cuda": Known(
        "an NVIDIA GPU, its driver, CUDA and cuDNN",
        build="'onnxruntime-gpu[cuda,cudnn]'",
        kind="GPU",
        vendor=_NVIDIA,
        options={"use_tf32": "0"},
    ),
    "tensorrt": Known(
        "an NVIDIA GPU, its driver, CUDA, cuDNN and TensorRT's libraries",
        build="'onnxruntime-gpu[cuda,cudnn]'",
        kind="GPU",
        vendor=_NVIDIA,
        int8=_SYMMETRIC,
        options_for={
            "fp16": {"trt_fp16_enable": "True"},
            "int8": {"trt_fp16_enable": "True", "trt_int8_enable": "True"},
        },
        profile_option="trt_profile_{}_shapes",
    ),
    "nvtensorrtrtx": Known(
        "an NVIDIA RTX GPU and its driver",
        plugin="onnxruntime-ep-nv-tensorrt-rtx",
        int8=_SYMMETRIC,
        profile_option="nv_profile_{}_shapes",
    ),
    "dml": Known(
        "a GPU with DirectX 12",
        build="onnxruntime-directml",
        system="win32",
        kind="GPU",
        runs_alone=True,
        plans_memory=False,
    ),
    "coreml": Known(
        "onnxruntime's build for macOS",
        system="darwin",
        kind="GPU",
        options={"ModelFormat": "MLProgram"},  # the older format computes in FP16 unasked
    ),
    "qnn": Known(
        "a Qualcomm NPU or GPU",
        plugin="onnxruntime-qnn",
        kind="NPU",
        int8=("int8-nncf",),
        needs_fixed_shapes=True,
    ),
    "openvino": Known(
        "an Intel CPU, GPU or NPU and its driver",
        plugin="onnxruntime-ep-openvino",
        int8=("int8-static", "int8-nncf"),
        options={"load_config": json.dumps(dict.fromkeys(("CPU", "GPU"), _AS_THE_GRAPH_SAYS))},
    ),
    "vitisai": Known(
        "an AMD NPU, and the onnxruntime of AMD's Ryzen AI software", kind="NPU", int8=_SYMMETRIC
    ),
    "migraphx": Known(
        "an AMD GPU, ROCm and MIGraphX",
        build="onnxruntime-migraphx",
        system="linux",
        kind="GPU",
        vendor=_AMD,
        int8=_SYMMETRIC,
    ),
    "webgpu": Known(
        "a GPU with Vulkan, Direct3D 12 or Metal",
        plugin="onnxruntime-ep-webgpu",
        kind="GPU",
        runs_alone=True,
    ),
}
