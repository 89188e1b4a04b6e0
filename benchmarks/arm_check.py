"""Load, predict and optimize on an emulated Arm CPU. It checks answers, and measures no speed.

The argument is a folder with an aarch64 Python, and the dependencies for it in `packages`.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from onnxsmith.kernels import building

ROOT = Path(__file__).resolve().parent.parent
CHECKS = """
import platform, sys
from pathlib import Path
import onnxsmith, toy_transformers, toys
from onnxsmith.bundle.manifest import read_manifest

assert platform.machine() == "aarch64"
stored, texts = Path(sys.argv[1]), toys.sentences(60)

session = onnxsmith.load(stored / "format-1/boxes", strict=True)
[found] = session.predict(stored / "format-1/scene.png")["detections"]
print("A stored detector runs on", session.info.engine, "and finds", found["label"], flush=True)
assert found["label"] == "blue" and not session.info.measured_here

model = toys.text_folder(Path("model"), toy_transformers.sentence_encoder())
Path("texts.txt").write_text("\\n".join(texts))
bundle = onnxsmith.optimize(model, "texts.txt", max_drop="5%", time_limit="20m", precisions="int8")
trials = read_manifest(bundle.path).trials
for trial in trials:
    print(trial.recipe, trial.outcome, trial.reason, trial.distance, sep=" | ")
assert all(trial.outcome != "failed" for trial in trials)
assert any(trial.recipe.needs_kernels for trial in trials)
first, second = (
    onnxsmith.load(each, strict=True).encode(texts[:8], normalize_embeddings=True)
    for each in (bundle, model / "onnx/model.onnx")
)
print("The least cosine to the source:", least := (first * second).sum(axis=1).min())
assert least > 0.95
"""


def main():
    arm = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copytree(ROOT / "src/onnxsmith", folder / "onnxsmith")
        library = folder / "onnxsmith/kernels" / building.LIBRARY.name
        sources = sorted(building.SOURCES.glob("*.c"))
        target = ("-target", "aarch64-linux-gnu.2.17", "-shared", "-fPIC")
        subprocess.run(
            [*building.ZIG, *building.FLAGS, *target, *sources, "-o", library], check=True
        )
        # Workers start `sys.executable`, which so is this script.
        python, system = folder / "python", arm / "debian/usr/aarch64-linux-gnu"
        emulator = [
            arm / "qemu/bin/qemu-execve-aarch64",
            "-cpu",
            "neoverse-n1",
            "-L",
            system,
            "-0",
            python,
        ]
        command = shlex.join(map(str, [*emulator, arm / "bin/python3"]))
        python.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        python.chmod(0o755)
        environment = os.environ | {
            "PYTHONHOME": str(arm),
            "PYTHONPATH": os.pathsep.join(map(str, (folder, arm / "packages", ROOT / "tests"))),
            "LD_LIBRARY_PATH": str(arm / "lib"),
            "ONNXSMITH_CACHE": str(folder / "cache"),
        }
        checks = [python, "-c", CHECKS, ROOT / "tests/bundles"]
        sys.exit(subprocess.run(checks, cwd=folder, env=environment).returncode)


if __name__ == "__main__":
    main()
