"""`--engine-option NAME=VALUE`: how TensorRT builds."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import asdict

from onnxsmith.errors import InputError
from onnxsmith.quantities import parse_size

_COUNTS = {"optimization_level": (0, 5), "timing_iterations": (1, 1000)}


class BuildOptions(Struct, frozen=True, omit_defaults=True):
    """None leaves the choice to the engine."""

    workspace: int | None = None  # bytes
    optimization_level: int | None = None
    timing_iterations: int | None = None

    def as_settings(self) -> dict[str, str]:
        chosen = {name: str(value) for name, value in asdict(self).items() if value is not None}
        return {"strongly_typed": "1", "tf32": "0", **chosen}


def parse_options(given: Mapping[str, str | int] | None) -> BuildOptions:
    values = {}
    for written, value in (given or {}).items():
        name, text = written.strip().lower().replace("-", "_"), str(value).strip()
        if name == "workspace":
            values[name] = parse_size(text, "The workspace")
        elif name in _COUNTS:
            least, most = _COUNTS[name]
            if text not in map(str, range(least, most + 1)):
                raise InputError(
                    f"{name} is {value!r}. Give a whole number from {least} to {most}."
                )
            values[name] = int(text)
        else:
            names = ", ".join(BuildOptions.__struct_fields__)
            raise InputError(f"Unknown engine option {written!r}. Choose from {names}.")
    return BuildOptions(**values)
