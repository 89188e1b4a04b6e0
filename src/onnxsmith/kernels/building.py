"""Compile `native/`. The build backend runs this file alone, so it imports nothing of onnxsmith."""

import platform
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
SOURCES = FOLDER / "native"
_SUFFIX = {"win32": "dll", "darwin": "dylib"}.get(sys.platform, "so")
LIBRARY = FOLDER / f"libonnxsmith_kernels.{_SUFFIX}"
FAILURE = FOLDER / "build-failure.txt"

ZIG = (sys.executable, "-m", "ziglang", "cc")
# A product and a sum are fused only where the code says so, and so alike on every path.
FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden")


def build_library() -> Path:
    """The library, or else a file that says why there is none: all else works without it."""
    FAILURE.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER) as folder:  # a process may have the old one open
        built = Path(folder, LIBRARY.name)
        command = [*ZIG, *FLAGS, *_target(), "-shared", "-fPIC", "-s", "-o", str(built)]
        command += map(str, sorted(SOURCES.glob("*.c")))
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode == 0:
            return built.replace(LIBRARY)
    LIBRARY.unlink(missing_ok=True)
    FAILURE.write_text(result.stderr, encoding="utf-8")
    return FAILURE


def _target() -> list[str]:
    """Not this machine's own CPU and C library, which zig would assume: the wheel may travel."""
    if platform.libc_ver()[0] == "glibc":
        return ["-target", f"{platform.machine()}-linux-gnu.2.17"]
    return ["-mcpu=baseline"]


if __name__ == "__main__" and build_library() == FAILURE:
    sys.exit(FAILURE.read_text(encoding="utf-8"))
