"""The kernels' C code without Python: under sanitizers, on emulated CPUs, and as it is built."""

import os
import platform
import re
import shutil
import subprocess
import sys

import pytest

from onnxsmith.host import this_host
from onnxsmith.kernels import building
from onnxsmith.kernels.building import FLAGS, SOURCES, ZIG

from conftest import ROOT, lacking

pytestmark = pytest.mark.full
_BINDING = ("operator.c", "node.c")
PROPERTIES = [
    *("-I", SOURCES, ROOT / "tests/kernel_properties.c"),
    *(path for path in SOURCES.glob("*.c") if path.name not in _BINDING),
]
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs an x86 CPU")


def program(name):
    return shutil.which(name) or lacking(f"it needs {name}")


def checked_sets(*command):
    return subprocess.check_output(command, text=True).split()


@on_x86
def test_properties_under_the_address_and_undefined_behaviour_sanitizers(tmp_path):
    sanitizers = ("-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    command = [program("gcc"), *FLAGS, *sanitizers, "-DAVX_VNNI_BY_AVX512", *PROPERTIES]
    subprocess.run([*command, "-o", tmp_path / "properties", "-lm", "-pthread"], check=True)
    has_vnni = "avx512vnni" in this_host().features
    assert checked_sets(tmp_path / "properties", "600") == [
        *["avx512-vnni", "avx-vnni"] * has_vnni,
        "avx2",
    ]


@pytest.mark.parametrize(
    ("machine", "cpus"),
    [
        ("aarch64", {"neoverse-n1": ["neon-dot"], "cortex-a53": []}),
        ("x86_64", {"Haswell": ["avx2"], "Nehalem": []}),
    ],
)
def test_properties_and_the_choice_of_instructions_on_emulated_cpus(tmp_path, machine, cpus):
    emulator, built = program(f"qemu-{machine}"), tmp_path / "properties"
    target = ("-target", f"{machine}-linux-musl")
    subprocess.run([*ZIG, *FLAGS, *target, *PROPERTIES, "-o", built], check=True)
    assert {cpu: checked_sets(emulator, "-cpu", cpu, built, "60") for cpu in cpus} == cpus


def test_the_operator_agrees_with_onnx_runtimes_own_header(build_cpp, tmp_path):
    header = (SOURCES / "onnxruntime_abi.h").read_text()
    positions = re.findall(r"X\((\w+), (\d+),", header)
    fields = {
        "name": "GetName",
        "provider": "GetExecutionProviderType",
        "destroy": "KernelDestroy",
        "input_type": "GetInputType",
        "input_count": "GetInputTypeCount",
        "output_type": "GetOutputType",
        "output_count": "GetOutputTypeCount",
        "input_kind": "GetInputCharacteristic",
        "output_kind": "GetOutputCharacteristic",
        "input_memory": "GetInputMemoryType",
        "create": "CreateKernelV2",
        "least_variadic_inputs": "GetVariadicInputMinArity",
        "are_variadic_inputs_alike": "GetVariadicInputHomogeneity",
        "compute": "KernelComputeV2",
        "first_opset": "GetStartVersion",
        "last_opset": "GetEndVersion",
    }
    claims = [
        *(f"offsetof(OrtApi, {name}) == {at} * sizeof(void*)" for name, at in positions),
        *(
            f"offsetof(RuntimeOperator, {a}) == offsetof(OrtCustomOp, {b})"
            for a, b in fields.items()
        ),
        "sizeof(RuntimeOperator) == sizeof(OrtCustomOp)",
        "int(PORT_VARIADIC) == INPUT_OUTPUT_VARIADIC && int(STATUS_FAIL) == ORT_FAIL",
    ]
    lines = ["#include <onnxruntime_c_api.h>", '#include "onnxruntime_abi.h"', "int main() {}"]
    lines += [f"static_assert({claim});" for claim in claims]
    (source := tmp_path / "abi.cpp").write_text("\n".join(lines))
    assert len(positions) > 20
    assert build_cpp(source, "-I", SOURCES).exists()


def test_all_else_works_where_the_kernels_do_not_build(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__", building.LIBRARY.name)
    kernels = (
        shutil.copytree(ROOT / "src/onnxsmith", tmp_path / "onnxsmith", ignore=ignored) / "kernels"
    )
    shutil.rmtree(kernels / "native")
    (kernels / "native").mkdir()
    (kernels / "native/broken.c").write_text("#error no such vector unit\n")
    assert subprocess.run([sys.executable, kernels / "building.py"], capture_output=True).returncode

    def onnxsmith(*arguments):
        command, paths = (
            [sys.executable, "-m", "onnxsmith", *arguments],
            {"PYTHONPATH": str(tmp_path)},
        )
        return " ".join(subprocess.check_output(command, env=os.environ | paths, text=True).split())

    assert re.search("No fused INT8 kernels: .* no such vector unit", onnxsmith("engines"))
    assert onnxsmith("run", ROOT / "tests/bundles/format-1/text", "w1 w2")
