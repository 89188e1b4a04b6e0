"""Whether one model can answer the requests that were written for another."""

from collections.abc import Callable, Iterator, Sequence

from onnxsmith.bundle.manifest import Manifest
from onnxsmith.model.signature import Signature, TensorSpec


def input_misfits(old: Signature, new: Signature) -> Iterator[str]:
    """The new one may take more shapes."""
    yield from _misfits("input", old.inputs, new.inputs, _covers)
    known = {spec.name for spec in old.inputs}
    yield from (f"it needs a further input, {p}" for p in new.inputs if p.name not in known)


def output_misfits(old: Signature, new: Signature) -> Iterator[str]:
    """The new one may have further outputs."""
    return _misfits("output", old.outputs, new.outputs, _may_give)


def misfits(old: Manifest, new: Manifest) -> list[str]:
    """For tensors, and for images or text."""
    if old.task.generates and new.task.generates:  # which are sent no tensors
        return new.task.shortcomings(old.task)
    signatures = (old.signature, new.signature)
    found = [*input_misfits(*signatures), *output_misfits(*signatures)]
    if old.preprocessing and type(new.preprocessing) is not type(old.preprocessing):
        found.append(f"it has no preprocessing for {old.preprocessing.noun}")
    elif old.preprocessing and type(new.task) is not type(old.task):
        found.append(f"its task is {new.task.describe(new.signature)}")
    return found


def prepares_differently(old: Manifest, new: Manifest) -> bool:
    """A client that sends tensors would then feed it wrongly, with no error."""
    if old.task.generates:  # which is sent none
        return False
    # A tokenizer's path holds the digest of its content.
    return bool(old.preprocessing and new.preprocessing != old.preprocessing)


def _misfits(
    kind: str,
    old: Sequence[TensorSpec],
    new: Sequence[TensorSpec],
    fits: Callable[[TensorSpec, TensorSpec], bool],
) -> Iterator[str]:
    specs = {spec.name: spec for spec in new}
    for spec in old:
        if (other := specs.get(spec.name)) is None:
            yield f"it lacks the {kind} {spec}"
        elif not fits(other, spec):
            yield f"its {kind} is {other}, not {spec}"


def _covers(wide: TensorSpec, narrow: TensorSpec) -> bool:
    if wide.type != narrow.type or (wide.shape and len(wide.shape) != len(narrow.shape)):
        return False
    axes = range(len(wide.shape))
    return all(wide.fixed_size(axis) in (None, narrow.fixed_size(axis)) for axis in axes)


def _may_give(new: TensorSpec, old: TensorSpec) -> bool:
    """An output's free axis usually follows an input's, so only two fixed sizes can clash."""
    if new.type != old.type or not new.shape or not old.shape:
        return new.type == old.type
    return len(new.shape) == len(old.shape) and all(
        a == b or not (isinstance(a, int) and isinstance(b, int))
        for a, b in zip(new.shape, old.shape, strict=True)
    )
