"""Builds the kernels into the package, also for an editable install."""

import runpy
import sysconfig
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelsHook(BuildHookInterface):
    def initialize(self, version, build_data):
        building = runpy.run_path(str(Path(self.root, "src/onnxsmith/kernels/building.py")))
        written = building["build_library"]()
        build_data["artifacts"].append(written.relative_to(Path(self.root).resolve()).as_posix())
        if written == building["LIBRARY"]:
            # It calls nothing in Python, so one wheel suits every version.
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")
        else:
            self.app.display_warning(f"The kernels are not built: {written.read_text()}")
