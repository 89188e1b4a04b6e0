"""How a server is set up. `workflows.serve` makes it from what the user has typed."""

from dataclasses import dataclass, field
from pathlib import Path

from onnxsmith.data.user_functions import NO_FUNCTIONS, UserFunctions
from onnxsmith.serve.worker.process import Spawn


@dataclass(frozen=True)
class Thresholds:
    errors: float = 0.05  # of a version's recent requests
    latency: float | None = None  # seconds, of their 95th percentile
    memory: int | None = None  # bytes, of all the server's processes


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int = 8001
    token: str | None = field(default=None, repr=False)
    no_auth: bool = False  # the user wants no check of who calls
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    max_body: int = 64_000_000
    max_queue: int = 128
    max_batch: int = 32
    timeout: float = 30
    drain_delay: float = 0
    streams: int | None = None
    replicas: int = 1
    spawn: Spawn | None = None  # for replicas, in place of a process here
    standby: int = 1
    fallbacks: dict[str, str] = field(default_factory=dict)
    functions: UserFunctions = NO_FUNCTIONS
    replay: float = 0.01  # the share of requests
    thresholds: Thresholds = Thresholds()
    webhook: str | None = field(default=None, repr=False)
