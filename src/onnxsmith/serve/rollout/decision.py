"""Whether a canary advances, holds or is rolled back.

Each figure is set against the live version's over the same time. It is rolled back as soon as a
limit is broken beyond doubt, and advances once there is enough evidence and no limit is broken.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from onnxsmith.quantities import format_share
from onnxsmith.registry.records import Policy
from onnxsmith.serve.rollout.figures import Figures, difference

# One chance in 2,000 for each look, since the same figures are looked at every second.
_Z = 3.3
_FEWEST_EVENTS = 5  # with fewer, Wilson's interval is too bold
_FEWEST_OUTCOMES = 30
_LATENCY_SLACK = 0.002  # seconds; a process that is seldom woken is that much slower anyway
# Without --min-agreement. Two good models differ, so only a plain disagreement counts.
FEWEST_COMPARED = 30
_PLAIN_AGREEMENT = 0.7
_PLAIN_AGREEMENT_OF_REPLIES = 0.05  # which part for good at their first differing character
_QUANTILES = {"median latency": 0.5, "95th percentile of latency": 0.95}


class Decision(NamedTuple):
    action: Literal["advance", "hold", "rollback"]
    reason: str


class _Breach(NamedTuple):
    is_sure: bool
    finding: str
    why_it_stays: str = "which may be chance"


def decide(
    live: Figures,
    canary: Figures,
    policy: Policy,
    seconds: float,
    outcomes_ever: int = 0,
    generates: bool = False,
) -> Decision:
    """`seconds` have passed at this share. `outcomes_ever` are the live version's, at any share."""
    breaches = [
        *_errors(live, canary, policy),
        *_slowness(live, canary, policy),
        *_outcomes(live, canary, policy),
        *_disagreement(canary, policy, outcomes_ever, generates),
    ]
    if sure := [each.finding for each in breaches if each.is_sure]:
        return Decision("rollback", "; ".join(sure))
    counts = f"{canary.requests:,} on the canary and {live.requests:,} on the live version"
    if min(canary.requests, live.requests) < policy.min_requests:
        return Decision("hold", f"too few requests: {counts}, of {policy.min_requests:,} each")
    needed = policy.min_requests if policy.min_agreement else 0
    if policy.min_agreement is None and not generates:  # where replies are sampled, none compare
        needed = min(FEWEST_COMPARED, policy.min_requests)
    if canary.agreement.count < needed:
        compared = f"{canary.agreement.count:,} of {needed:,}"
        return Decision("hold", f"too few answers compared: {compared}")
    reported = min(canary.outcomes.count, live.outcomes.count)
    if reported < _FEWEST_OUTCOMES <= outcomes_ever:  # clients do report, and outcomes come late
        return Decision("hold", f"too few outcomes: {reported} of {_FEWEST_OUTCOMES} on each side")
    if breaches:
        return Decision("hold", f"{breaches[0].finding}, {breaches[0].why_it_stays}")
    if policy.manual:
        return Decision("hold", "it is within its limits, and is to be promoted by hand")
    if seconds < policy.min_seconds:
        return Decision("hold", f"{seconds:.0f} of {policy.min_seconds:g} s at this share")
    return Decision("advance", f"within its limits, after {counts}")


def _errors(live: Figures, canary: Figures, policy: Policy) -> Iterator[_Breach]:
    own, other = canary.errors, live.errors
    if (extra := difference(own, other, _Z)) and extra.value > policy.max_extra_errors:
        yield _Breach(
            extra.low > policy.max_extra_errors and own.total >= _FEWEST_EVENTS,
            f"it failed {own.total:,.0f} of {own.count:,} requests, and the live version "
            f"{other.total:,.0f} of {other.count:,}",
        )


def _slowness(live: Figures, canary: Figures, policy: Policy) -> Iterator[_Breach]:
    def allowed(seconds: float) -> float:
        return seconds * (1 + policy.max_slowdown) + _LATENCY_SLACK

    for name, quantile in _QUANTILES.items():
        own, other = canary.latency(quantile, _Z), live.latency(quantile, _Z)
        if own and other and own.value > allowed(other.value):
            yield _Breach(
                own.low > allowed(other.high)
                and canary.requests * (1 - quantile) >= _FEWEST_EVENTS,
                f"its {name} is {own.value * 1e3:,.1f} ms, and the live version's "
                f"{other.value * 1e3:,.1f} ms",
            )


def _outcomes(live: Figures, canary: Figures, policy: Policy) -> Iterator[_Breach]:
    own, other = canary.outcomes, live.outcomes
    if (drop := difference(other, own, _Z)) and drop.value > policy.max_outcome_drop:
        yield _Breach(
            drop.low > policy.max_outcome_drop and own.count >= _FEWEST_EVENTS,
            f"its mean outcome is {own.total / own.count:.3f} of {own.count:,}, and the live "
            f"version's {other.total / other.count:.3f} of {other.count:,}",
        )


def _disagreement(
    canary: Figures, policy: Policy, outcomes_ever: int, generates: bool
) -> Iterator[_Breach]:
    usual = _PLAIN_AGREEMENT_OF_REPLIES if generates else _PLAIN_AGREEMENT
    least = usual if policy.min_agreement is None else policy.min_agreement
    compared = canary.agreement
    if not (agreement := compared.estimate(_Z)) or agreement.value >= least:
        return
    finding = (
        f"it agrees with the live version by {agreement.value:.1%} on {compared.count:,} "
        f"answers, under {format_share(least)}"
    )
    if policy.min_agreement is None and (policy.manual or outcomes_ever):
        yield _Breach(False, finding, "so it is to be promoted by hand")  # it may be the better one
    else:
        is_sure = agreement.high < least and compared.count - compared.total >= _FEWEST_EVENTS
        yield _Breach(is_sure, finding + " (see --min-agreement)" * (policy.min_agreement is None))
