"""Tell the log and the webhook when a condition begins, and when it has ended."""

import asyncio
import html
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from onnxsmith.registry.ledger import now as timestamp

_CALM_SECONDS = 5  # before an alert is resolved, so that a figure at its threshold does not flap
_BACKLOG = 100
_PAUSES, _TIMEOUT = (0, 1, 5), 5  # seconds: before each try, and for each
_log = logging.getLogger("onnxsmith.serve")


class Subject(NamedTuple):
    alert: str
    model: str | None = None
    version: int | None = None


@dataclass
class _Alert:
    message: str
    since: str
    last_seen: float


class Alerts:
    def __init__(self, webhook: str | None) -> None:
        self.firing: dict[Subject, _Alert] = {}
        self._webhook = webhook
        self._outbox: asyncio.Queue[dict[str, Any]] = asyncio.Queue(_BACKLOG)

    def update(self, conditions: Iterable[tuple[Subject, str]], now: float) -> None:
        for subject, finding in conditions:
            message = f"{finding.removesuffix('.')}."
            alert = self.firing.get(subject)
            # A rollback's message holds its time, so another message is another rollback.
            if alert and (subject.alert != "rollback" or alert.message == message):
                alert.message, alert.last_seen = message, now
            else:
                self.firing[subject] = _Alert(message, timestamp(), now)
                self._tell("firing", subject)
        for subject, alert in list(self.firing.items()):
            if now - alert.last_seen > _CALM_SECONDS:
                self._tell("resolved", subject)
                del self.firing[subject]

    def document(self, subject: Subject) -> dict[str, Any]:
        alert = self.firing[subject]
        return {**subject._asdict(), "message": alert.message, "since": alert.since}

    async def deliver(self) -> None:
        while True:
            await self._post(await self._outbox.get())

    def _tell(self, status: str, subject: Subject) -> None:
        text = f"Alert {subject.alert} {status}: {self.firing[subject].message}"
        _log.log(logging.WARNING if status == "firing" else logging.INFO, "%s", text)
        if self._webhook and not self._outbox.full():
            # Chat services show `text`, and would read <!channel> in a name as their own markup.
            shown = html.escape(text, quote=False)
            self._outbox.put_nowait({"status": status, **self.document(subject), "text": shown})

    async def _post(self, document: dict[str, Any]) -> None:
        for pause in _PAUSES:
            await asyncio.sleep(pause)
            if (fault := await asyncio.to_thread(self._try_to_post, document)) is None:
                return
        _log.warning("The webhook has not taken the alert %s: %s.", document["alert"], fault)

    def _try_to_post(self, document: dict[str, Any]) -> str | None:
        """What went wrong, without the URL, which is often a secret."""
        import httpx2

        assert self._webhook is not None
        try:
            with httpx2.stream("POST", self._webhook, json=document, timeout=_TIMEOUT) as response:
                return None if response.is_success else f"it answers {response.status_code}"
        except Exception as error:  # such as a proxy's setting; no alert may end the server
            return type(error).__name__
