"""Run a Python script, and all that it starts, as if this CPU had nothing newer than AVX2."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    described = Path("/proc/cpuinfo").read_text()
    if "cpuid_fault" not in described:
        sys.exit("This CPU cannot trap CPUID, so its instructions cannot be hidden.")
    with tempfile.TemporaryDirectory() as folder:
        shim, flags = Path(folder, "avx2_only.so"), Path(folder, "cpuinfo")
        flags.write_text(re.sub(r" (avx512|avx_|amx)\w*", "", described))
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-O1", "-shared", "-fPIC", source, "-o", shim], check=True)
        environment = os.environ | {"LD_PRELOAD": str(shim), "AVX2_CPUINFO": str(flags)}
        sys.exit(subprocess.run([sys.executable, *sys.argv[1:]], env=environment).returncode)
