"""`--ray`: the nodes that a job's trials run on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from onnxsmith.cluster.connection import connected
from onnxsmith.progress import current_progress

if TYPE_CHECKING:
    from onnxsmith.cluster.nodes import Nodes


@contextmanager
def nodes_at(address: str | None, use_cache: bool = True) -> Iterator["Nodes | None"]:
    if address is None:
        yield None
        return
    progress = current_progress()
    progress.working_on("Joining the cluster")
    with connected(address, progress.warn):
        from onnxsmith.cluster.nodes import choose_nodes

        yield choose_nodes(progress, use_cache)
