"""Check a caller's feed against the source model's inputs, the same way for every engine."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxsmith.errors import InputError
from onnxsmith.model.signature import Array, Feed, Signature, TensorSpec, format_shape


class FeedChecker:
    """On the path of every call, so all that can be is worked out once."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._output_names = {spec.name for spec in signature.outputs}
        self._inputs = [
            (
                spec,
                spec.dtype,
                [(axis, size) for axis, size in enumerate(spec.shape) if isinstance(size, int)],
            )
            for spec in signature.inputs
        ]

    def check(self, output_names: Sequence[str] | None, given: Mapping[str, Any]) -> Feed:
        if output_names and not self._output_names.issuperset(output_names):
            known = [spec.name for spec in self._signature.outputs]
            raise InputError(f"Cannot return {output_names!r}: give a list out of {known}.")
        if type(given) is not dict and not isinstance(given, Mapping):
            raise InputError(f"The feed is a {type(given).__name__}. Give a dict by input name.")
        if len(given) != len(self._inputs):
            raise self._wrong_names(given)
        feed = {}
        for spec, dtype, fixed_sizes in self._inputs:
            if spec.name not in given:
                raise self._wrong_names(given)
            array = feed[spec.name] = given[spec.name]
            if dtype is None:  # not a tensor: the engine checks it
                continue
            if type(array) is not np.ndarray or array.dtype != dtype:
                array = feed[spec.name] = _as_tensor(array, spec)
            shape = array.shape
            if spec.shape and (
                len(shape) != len(spec.shape) or any(shape[a] != size for a, size in fixed_sizes)
            ):
                raise InputError(f"The input {spec} cannot take the shape {format_shape(shape)}.")
        return feed

    def _wrong_names(self, given: Mapping[str, Any]) -> InputError:
        return InputError(
            f"The feed holds {list(given)}, but the model takes "
            f"{self._signature.describe_inputs()}."
        )


def _as_tensor(value: Any, spec: TensorSpec) -> Array:
    """As in ONNX Runtime: a list is converted, while an array must already have the type."""
    if isinstance(value, list | tuple):
        try:
            return np.array(value, spec.dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(f"The list given for {spec} does not fit it: {error}") from error
    array = np.asarray(value.numpy() if type(value).__name__ == "OrtValue" else value)
    if spec.kind == "O" and array.dtype.kind in "US":
        return array.astype(str).astype(object)
    if array.dtype != spec.dtype:
        raise InputError(f"The input {spec} was given {array.dtype}. Convert it with astype.")
    return array
