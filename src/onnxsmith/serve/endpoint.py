"""A model's name, and the versions behind it."""

from dataclasses import dataclass, field

from onnxsmith.serve.failures import NotFoundError, quoted
from onnxsmith.serve.rollout.breaker import Breaker
from onnxsmith.serve.rollout.trial import Trial
from onnxsmith.serve.version import Version


@dataclass(eq=False)
class Endpoint:
    name: str
    live: Version
    versions: dict[int, Version]  # those that are loaded
    heirs: dict[int, int | None] = field(default_factory=dict)  # of the retired ones
    trial: Trial | None = None
    breaker: Breaker = field(default_factory=Breaker)
    fallbacks: int = 0  # answers by the lighter model

    def share(self, version: Version) -> float:
        """Of the requests that name no version."""
        trial = self.trial
        shares = {self.live: 1 - trial.share, trial.rival: trial.share} if trial else {self.live: 1}
        return shares.get(version, 0)

    def version(self, written: str) -> Version:
        """The one that a request names; with no name, the live one."""
        if not written:
            return self.live
        number: int | None = int(written) if written.isdecimal() and len(written) < 10 else 0
        if number in self.heirs and (number := self.heirs[number]) is None:
            return self.live
        if number not in self.versions:
            served = ", ".join(map(str, sorted(self.versions)))
            raise NotFoundError(
                f"{self.name!r} serves no version {quoted(written)}. It serves {served}."
            )
        return self.versions[number]

    def take_feedback(self, version: str, outcome: float) -> bool:
        """Whether it was counted. Outcomes come late, and their version may have gone."""
        named = next((v for n, v in self.versions.items() if str(n) == version), None)
        if named:
            named.record.total.outcomes.add(outcome)
            if self.trial and (record := self.trial.records.get(named)):
                record.total.outcomes.add(outcome)
        return named is not None
