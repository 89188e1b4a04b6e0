"""Lines of code that load a bundle's winner."""

from onnxsmith.bundle.manifest import Manifest, Variant


def python_lines(manifest: Manifest, folder: str) -> list[str]:
    use = manifest.task.python_use(manifest.signature, manifest.preprocessing)
    return ["import onnxsmith", f"session = onnxsmith.load({folder!r})", use]


def cpp_lines(variant: Variant, folder: str) -> list[str]:
    """Empty for an accelerator, whose set-up is its vendor's, and where tokens are generated."""
    recipe = variant.recipe
    if recipe.device != "cpu" or recipe.decoder or (write := recipe.capabilities.cpp_lines) is None:
        return []
    return write(f"{folder}/{variant.graph}", variant.settings, recipe.shapes)
