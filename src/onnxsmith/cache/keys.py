"""What an artifact depends on. If any part changes, it is another artifact."""

import platform

from msgspec import Struct
from msgspec.structs import replace

from onnxsmith.cache.digests import digest
from onnxsmith.engines.loading import engine_of
from onnxsmith.engines.recipe import Recipe
from onnxsmith.host import instruction_sets, this_host

# Raise it with any change to what the engines' modules write, or to a record's fields.
LAYOUT = 3
_HASHED = ("graph", "weights", "probes", "recipe", "options", "engine build", "instruction sets")


class Key(Struct, frozen=True):
    subject: dict[str, str]  # what was compiled; nothing can vouch for a difference here
    platform: dict[str, str]  # where; an execution provider may vouch for another

    @property
    def family(self) -> str:
        """Shared by the artifacts of one subject, on whichever platform."""
        return digest(self.subject)[:32]

    @property
    def name(self) -> str:
        return f"{self.family}-{digest(self.platform)[:16]}"

    @property
    def parts(self) -> dict[str, str]:
        return self.subject | self.platform

    def differences(self, other: "Key") -> list[str]:
        ours, theirs = self.parts, other.parts
        return [part for part in ours | theirs if ours.get(part, "") != theirs.get(part, "")]

    def changes_since(self, earlier: "Key") -> str:
        def change(part: str) -> str:
            before, now = (key.parts.get(part) or "none" for key in (earlier, self))
            return f"the {part} changed" + f" from {before} to {now}" * (part not in _HASHED)

        parts = self.differences(earlier)
        if "recipe" in parts:  # the options and the engine follow from it
            parts = parts[: parts.index("recipe") + 1]
        return "; ".join(map(change, parts))


def make_key(model: dict[str, str], recipe: Recipe, target: dict[str, str] | None = None) -> Key:
    """`model` has the digests of the graph, the weights and the probes. `target` is a platform
    other than this one."""
    engine, host = engine_of(recipe), this_host()
    # An engine that compiles differently for another thread count names it in its platform.
    compiled = replace(recipe, threads=None, batch=1, max_rows=None, largest_batch=None)
    subject = {
        **model,
        "recipe": digest(replace(compiled, device=recipe.device_kind)),
        "options": digest(engine.settings(replace(compiled, streams=1))),
        "system": f"{platform.system()} {platform.machine()}",
        "cache layout": str(LAYOUT),
    }
    hardware = {"CPU": host.cpu, "instruction sets": " ".join(instruction_sets())}
    own = target or engine.platform(recipe)
    may_use_cpu = recipe.capabilities.default_device == "cpu" or recipe.decoder
    return Key(subject, own | hardware if may_use_cpu else own)
