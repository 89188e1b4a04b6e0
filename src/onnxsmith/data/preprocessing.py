"""Which preprocessing a model gets: from its own files, overridden by flags."""

from pathlib import Path

from msgspec.structs import replace

from onnxsmith.data.audio_preprocessing import audio_preprocessing
from onnxsmith.data.decoding import Decoding
from onnxsmith.data.image_preprocessing import (
    ImageOptions,
    image_input,
    image_preprocessing,
)
from onnxsmith.data.image_settings import ImageSettings, image_settings
from onnxsmith.data.inputs import Preprocessing
from onnxsmith.data.text_settings import (
    find_tokenizer,
    text_inputs,
    text_preprocessing,
)
from onnxsmith.errors import InputError, UnimplementedError
from onnxsmith.model.generation import encoder_inputs, is_whole
from onnxsmith.model.locate import ModelFiles
from onnxsmith.model.signature import Signature
from onnxsmith.progress import current_progress


def choose_preprocessing(
    model: ModelFiles,
    signature: Signature,
    image: ImageOptions,
    tokenizer: Path | None,
    *,
    data_needs_it: bool,
    usual: ImageSettings | None = None,
) -> Preprocessing | None:
    """None where nothing says how. Defaults stand in only if the data is images."""
    decoding = Decoding.of(model) if is_whole(signature) else None
    flagged, signature = image != ImageOptions(), encoder_inputs(signature)
    try:
        audio = audio_preprocessing(model, signature, decoding)
    except UnimplementedError as error:
        if data_needs_it:
            raise
        current_progress().warn(f"It will take no recordings. {error}")
        return None
    spec, inputs = None if audio else image_input(signature), text_inputs(signature)
    if (flagged and spec is None) or (tokenizer and inputs is None):
        flags, kind = ("--tokenizer", "token ids") if tokenizer else ("the image flags", "images")
        raise InputError(
            f"{model.graph}: takes {signature.describe_inputs()}, which are not {kind}. "
            f"Leave out {flags}."
        )
    if spec and (flagged or data_needs_it or image_settings(model)):
        try:
            return image_preprocessing(spec, signature, model, image, usual)
        except UnimplementedError as error:
            if flagged or data_needs_it:
                raise
            current_progress().warn(f"It will take no images. {error}")
            return None
    if inputs and (path := find_tokenizer(model, tokenizer)):
        return replace(text_preprocessing(inputs, signature, model, path), decoding=decoding)
    return audio
