"""The nodes that one job runs on, which are all of one kind, and a task on one of them."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import ray

from onnxsmith.cluster.connection import NODE_ID, ClusterError
from onnxsmith.cluster.payloads import Mirror, Payload, Return, Sender, node_folder
from onnxsmith.errors import OnnxsmithError, one_line
from onnxsmith.host import Host, this_host
from onnxsmith.progress import Progress
from onnxsmith.release import code_digest

_RETRIES = 3  # Ray's, of a task whose worker or node is lost
_POLL_SECONDS, _SURVEY_SECONDS, _ROLL_CALL_SECONDS = 0.25, 60, 5


class Outcome(NamedTuple):
    node: str
    value: Any
    error: OnnxsmithError | None


@dataclass
class Nodes:
    host: Host
    resources: dict[str, float]  # all of one node's: a task leaves no room for another
    ids: list[str]
    _sender: Sender = field(default_factory=Sender)

    def run(
        self,
        work: Callable[..., Any],
        arguments: tuple[Any, ...],
        scratch: Path,
        meanwhile: Callable[[], None],
        avoiding: Collection[str] = (),
    ) -> Outcome:
        """`work(an empty folder, *arguments)`. If `meanwhile` raises, the task is cancelled."""
        alive = self._alive()
        wanted = [each for each in alive if each not in avoiding] or alive
        options = {**self.resources, "label_selector": {NODE_ID: f"in({','.join(wanted)})"}}
        payload = self._sender.pack((work, arguments), scratch)
        task = _task.options(**options, name=work.__name__).remote(payload)
        try:
            roll_call = time.monotonic()
            while not ray.wait([task], timeout=_POLL_SECONDS, fetch_local=False)[0]:
                meanwhile()
                if time.monotonic() > roll_call + _ROLL_CALL_SECONDS:
                    roll_call = time.monotonic()
                    if not set(wanted) & set(self._alive()):
                        ray.cancel(task, force=True)
                        return self.run(work, arguments, scratch, meanwhile)
            returned: Return = ray.get(task)
        except ray.exceptions.RayError as error:
            raise ClusterError(f"Ray has failed to run a task: {one_line(error)}") from error
        except BaseException:
            ray.cancel(task, force=True)
            raise
        return Outcome(*returned.unpack())

    def _alive(self) -> list[str]:
        if alive := [n["NodeID"] for n in ray.nodes() if n["Alive"] and n["NodeID"] in self.ids]:
            return alive
        raise ClusterError(f"The cluster has lost all its nodes of this kind ({self.host.cpu}).")


def _run(payload: Payload) -> Return:
    with node_folder() as root, node_folder() as own:
        mirror = Mirror(root, payload)
        (work, arguments), value, failure = mirror.value, None, None
        try:
            value = work(own, *arguments)
        except OnnxsmithError as error:
            error.args = (mirror.in_senders_terms(str(error)),)
            failure = error
        return mirror.send_back((ray.get_runtime_context().get_node_id(), value, failure))


def _describe() -> tuple[str, Host]:
    return code_digest(), this_host()


_task = ray.remote(max_retries=_RETRIES)(_run)


def choose_nodes(progress: Progress, use_cache: bool) -> Nodes:
    """Those like this one, or if it has no CPU to offer, the commonest kind.

    Speeds from two kinds could not be compared, and INT8 rounds differently on each.
    """
    progress.working_on("Asking the cluster's nodes what they are")
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    asked = ray.remote(num_cpus=0, max_retries=0)(_describe)
    replies = [asked.options(label_selector={NODE_ID: n["NodeID"]}).remote() for n in nodes]
    if replies:
        ray.wait(replies, num_returns=len(replies), timeout=_SURVEY_SECONDS)
    kinds: dict[bytes, list[Nodes]] = defaultdict(list)
    for node, reply in zip(nodes, replies, strict=True):
        try:
            code, host = ray.get(reply, timeout=0)
            if code != code_digest():
                raise OnnxsmithError("it has another version of onnxsmith")
        except (ray.exceptions.RayError, OnnxsmithError) as error:
            progress.warn(f"A node is left out, {node['NodeName']}: {one_line(error, 160)}.")
            continue
        sizes = {f"num_{name.lower()}s": node["Resources"].get(name, 0) for name in ("CPU", "GPU")}
        kind = (host, sizes, node["Labels"].get("ray.io/accelerator-type"))
        kinds[msgspec.json.encode(kind)].append(Nodes(host, sizes, [node["NodeID"]]))
    if not kinds:
        raise ClusterError("The cluster has no node with a CPU and this version of onnxsmith.")
    alike = max(kinds.values(), key=_preference)
    ids = [each.ids[0] for each in alike]
    chosen = Nodes(alike[0].host, alike[0].resources, ids, Sender(use_cache))
    progress.say(
        f"Using {len(alike)} of the cluster's {len(nodes)} nodes: {chosen.host.cpu}, "
        f"{chosen.host.cores} cores. The figures hold for that hardware."
    )
    return chosen


def _preference(alike: list[Nodes]) -> tuple[bool, int]:
    return ray.get_runtime_context().get_node_id() in (each.ids[0] for each in alike), len(alike)
