"""What a public function returns: the document that its command prints with `--json`."""

from typing import Any

import msgspec


def as_document(value: object) -> dict[str, Any]:
    """Through JSON itself, so that tuples are lists and NaN is None, as a reader finds them."""
    return msgspec.json.decode(msgspec.json.encode(value), type=dict[str, Any])
