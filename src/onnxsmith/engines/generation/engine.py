"""An encoder-decoder's two engines, as one."""

from pathlib import Path

import msgspec

from onnxsmith.engines.base import Compatibility, Device, Engine, Kernel
from onnxsmith.engines.generation.runner import EncoderDecoder, Layout
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import InputError
from onnxsmith.model.generation import decoder_beside, encoder_feed, whole_signature
from onnxsmith.model.signature import Feed, Runner, Signature

_LAYOUT = "layout.json"


class BothEngines(Engine):
    """What concerns a device is the encoder's business, since the decoder runs on the CPU."""

    def __init__(self, encoder: Engine, decoder: Engine) -> None:
        self._encoder, self._decoder = encoder, decoder

    def version(self) -> str:
        return self._encoder.version()

    def device(self, name: str) -> Device:
        return self._encoder.device(name)

    def read_signature(self, graph: Path) -> Signature:
        Layout.of(graph)  # which names what is wrong with a pair of files that is not ours
        self._decoder.read_signature(decoder_beside(graph))
        return whole_signature(self._encoder.read_signature(graph))

    def load(self, graph: Path, recipe: Recipe, signature: Signature) -> list[Runner]:
        layout = Layout.of(graph)
        [encoder] = self._encoder.load(graph, recipe, layout.encoder)
        [decoder] = self._decoder.load(decoder_beside(graph), recipe.of_decoder, layout.decoder)
        return [EncoderDecoder(encoder, decoder, layout)]

    def compile(
        self,
        graph: Path,
        recipe: Recipe,
        signature: Signature,
        folder: Path,
        timings: Path | None = None,
    ) -> list[str]:
        layout = Layout.of(graph)
        strings = self._encoder.compile(graph, recipe, layout.encoder, folder, timings)
        if any(folder.iterdir()):
            (own := folder / "decoder").mkdir()
            self._decoder.compile(decoder_beside(graph), recipe.of_decoder, layout.decoder, own)
            (folder / _LAYOUT).write_bytes(msgspec.json.encode(layout))
        return strings

    def load_compiled(self, folder: Path, recipe: Recipe, signature: Signature) -> list[Runner]:
        layout = msgspec.json.decode((folder / _LAYOUT).read_bytes(), type=Layout)
        [encoder] = self._encoder.load_compiled(folder, recipe, layout.encoder)
        [decoder] = self._decoder.load_compiled(
            folder / "decoder", recipe.of_decoder, layout.decoder
        )
        return [EncoderDecoder(encoder, decoder, layout)]

    def platform(self, recipe: Recipe) -> dict[str, str]:
        own = self._decoder.platform(recipe.of_decoder)
        return self._encoder.platform(recipe) | {f"decoder's {k}": v for k, v in own.items()}

    def compatibility(self, recipe: Recipe, written: str) -> Compatibility:
        """A provider can only object: it cannot vouch for the decoder."""
        state = self._encoder.compatibility(recipe, written)
        return state if state == "unsupported" else "not applicable"

    def profile(self, graph: Path, recipe: Recipe, feed: Feed, runs: int) -> list[Kernel]:
        """The encoder's."""
        return self._encoder.profile(graph, recipe, encoder_feed(feed), runs)

    def settings(self, recipe: Recipe) -> dict[str, str]:
        own = self._decoder.settings(recipe.of_decoder)
        return self._encoder.settings(recipe) | {f"decoder.{k}": v for k, v in own.items()}

    def platform_of(self, target: str) -> dict[str, str]:
        raise InputError("An encoder-decoder is compiled where it runs. Leave out --target.")
