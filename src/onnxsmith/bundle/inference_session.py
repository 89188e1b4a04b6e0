"""The methods of `onnxruntime.InferenceSession` that ordinary callers use beside `run`."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from onnxsmith.bundle.stages import FallbackChain
from onnxsmith.engines.loading import get_engine
from onnxsmith.errors import InputError
from onnxsmith.model.metadata import ModelMetadata, read_metadata
from onnxsmith.model.signature import TensorSpec

_CPU_PROVIDER = "CPUExecutionProvider"


class InferenceSessionMethods:
    _chain: FallbackChain
    run: Callable[..., list[Any]]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """As `run`, with an `OrtValue` on the CPU for each array."""
        from onnxruntime import OrtValue

        outputs = self.run(output_names, input_dict_ort_values, run_options)
        return list(map(OrtValue.ortvalue_from_numpy, outputs))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Run in another thread, which then calls `callback(outputs, user_data, error_text)`."""

        def call() -> None:
            try:
                outputs, failure = self.run(output_names, input_feed, run_options), ""
            except Exception as error:
                outputs, failure = [], str(error)
            callback(outputs, user_data, failure)

        threading.Thread(target=call).start()

    def get_inputs(self) -> list[TensorSpec]:
        return _copies(self._chain.signature.inputs)

    def get_outputs(self) -> list[TensorSpec]:
        return _copies(self._chain.signature.outputs)

    def get_overridable_initializers(self) -> list[TensorSpec]:
        """None: the weights are compiled in."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        """The source model's."""
        source = self._chain.stages[-1].loader.source
        source.files.check()
        return read_metadata(source.graph)

    def get_providers(self) -> list[str]:
        """Where the best variant runs, in ONNX Runtime's terms, whichever engine runs it."""
        working = (stage.recipe for stage in self._chain.stages if not stage.fault)
        if (best := next(working, None)) is None or best.device == "cpu":
            return [_CPU_PROVIDER]
        own = best.capabilities.provider or get_engine(best.engine).settings(best)["provider"]
        return [own, _CPU_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in self.get_providers()}

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Any = None
    ) -> None:
        """Only checks that they hold the provider in use, since the device was chosen at load."""
        names = [each if isinstance(each, str) else each[0] for each in providers or ()]
        if names and (own := self.get_providers()[0]) not in names:
            raise InputError(
                f"{self._chain.name}: runs on {own}, and cannot move to {names[0]}. Give the "
                "device to `optimize --engine`, or for a plain file to `load(engine=...)`."
            )

    def enable_fallback(self) -> None:
        """Let a call that fails on a variant go on to the next, as it does by default."""
        self._chain.strict = False

    def disable_fallback(self) -> None:
        """From now on as under `load(strict=True)`."""
        self._chain.strict = True


def _copies(specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    return [replace(spec, shape=list(spec.shape)) for spec in specs]
