"""Whether an artifact may run on this machine."""

from collections.abc import Sequence
from typing import get_args

from onnxsmith.cache.keys import Key
from onnxsmith.cache.records import Record
from onnxsmith.engines.base import Compatibility
from onnxsmith.engines.loading import engine_of
from onnxsmith.engines.recipe import Recipe
from onnxsmith.errors import OnnxsmithError, one_line


class CheckFailedError(OnnxsmithError):
    """The compatibility check itself failed, which says nothing about the artifact."""


def engine_verdict(recipe: Recipe, strings: Sequence[str]) -> Compatibility:
    engine = engine_of(recipe)
    try:
        states = [engine.compatibility(recipe, written) for written in set(strings)]
    except (OnnxsmithError, OSError) as error:
        raise CheckFailedError(f"its compatibility check failed ({one_line(error)})") from error
    return min(states, key=get_args(Compatibility).index, default="not applicable")


def judge(record: Record, key: Key, recipe: Recipe) -> Compatibility:
    """The engine's word stands. Where it has none, only our own key can vouch."""
    if record.key.subject != key.subject:
        return "unsupported"
    try:
        state = engine_verdict(recipe, record.compatibility)
    except CheckFailedError:
        if record.key == key:
            raise
        # Or one old string that a new provider trips over would bar compiling for good.
        return "not applicable"
    if state != "not applicable":
        return state
    match key.differences(record.key):
        case []:
            return "optimal"
        case ["threads"]:
            return "prefers recompilation"
    return state


def objection(record: Record, key: Key, state: Compatibility) -> str:
    """Why it is not simply used."""
    words = [key.changes_since(record.key)]
    if state == "unsupported":
        words.append("the provider does not support the earlier artifact")
    elif state == "prefers recompilation":
        words.append("recompilation is preferred")
    return "; ".join(filter(None, words))
