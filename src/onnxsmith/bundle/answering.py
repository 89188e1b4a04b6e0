"""What `run` and the server share to feed a bundle and to give its answers."""

from pathlib import Path

import msgspec

from onnxsmith.bundle.checksums import verify_files
from onnxsmith.bundle.manifest import Manifest
from onnxsmith.data.inputs import Preprocessing
from onnxsmith.errors import BundleError

ANSWER_ENCODER = msgspec.json.Encoder(enc_hook=lambda array: array.tolist())


def bundled_preprocessing(folder: Path, manifest: Manifest) -> Preprocessing | None:
    if (steps := manifest.preprocessing) is None:
        return None
    try:
        verify_files(folder, manifest, steps.files.values())
    except BundleError as error:
        raise BundleError(f"{error}. Copy the bundle again.") from error
    return steps.with_files({name: str(folder / path) for name, path in steps.files.items()})
