import math

import numpy as np
import pytest

from onnxsmith.registry.records import Policy
from onnxsmith.serve.rollout.breaker import Breaker
from onnxsmith.serve.rollout.decision import decide
from onnxsmith.serve.rollout.figures import Figures, Mean, Record, difference
from onnxsmith.serve.rollout.trial import place_of


def figures(requests, errors=0, seconds=0.02, slow=0, outcomes=(0, 0), agreement=(30, 27)):
    found = Figures(outcomes=Mean(*outcomes), agreement=Mean(*agreement))
    for number in range(requests - errors):
        found.add_answer(seconds * (20 if number < slow else 1))
    for _ in range(errors):
        found.add_failure()
    return found


@pytest.mark.parametrize(
    ("live", "canary", "policy", "action", "reason"),
    [
        ({}, {}, {}, "advance", "within its limits"),
        ({}, {"requests": 0}, {}, "hold", "too few requests"),
        ({"requests": 199}, {}, {}, "hold", "too few requests"),
        ({}, {}, {"min_seconds": 61}, "hold", "60 of 61 s"),
        ({}, {}, {"manual": True}, "hold", "by hand"),
        ({}, {"errors": 30}, {"manual": True}, "rollback", "failed 30 of 300"),
        ({}, {"requests": 8, "errors": 8}, {}, "rollback", "failed 8 of 8"),
        ({}, {"requests": 1, "errors": 1}, {}, "hold", "too few"),
        ({}, {"errors": 5}, {}, "hold", "may be chance"),
        ({"errors": 600}, {"errors": 60}, {}, "advance", ""),  # an outage hits both
        ({}, {"seconds": 0.04}, {}, "rollback", "median latency is 40"),
        ({}, {"seconds": 0.04}, {"max_slowdown": 2}, "advance", ""),
        ({"seconds": 0.5}, {"seconds": 0.5}, {}, "advance", ""),
        ({"seconds": 2e-4}, {"seconds": 8e-4}, {}, "advance", ""),
        ({}, {"slow": 60}, {}, "rollback", "95th percentile"),
        ({"outcomes": (900, 810)}, {"outcomes": (200, 140)}, {}, "rollback", "outcome is 0.700"),
        ({"outcomes": (900, 810)}, {"outcomes": (200, 190)}, {}, "advance", ""),
        ({}, {"agreement": (200, 120)}, {"min_agreement": 0.9}, "rollback", "by 60.0%"),
        ({}, {"agreement": (30, 8)}, {}, "rollback", "by 26.7% on 30 answers, under 70%"),
        ({}, {"agreement": (30, 19)}, {}, "hold", "may be chance"),
        ({}, {"agreement": (29, 29)}, {}, "hold", "too few answers"),
        ({}, {"agreement": (30, 8)}, {"manual": True}, "hold", "agrees with the live version by"),
        ({}, {"agreement": (0, 0)}, {"min_agreement": 0}, "advance", ""),
        ({}, {"agreement": (20, 20)}, {"min_agreement": 0.9}, "hold", "too few answers"),
        ({}, {"agreement": (200, 199)}, {"min_agreement": 0.9}, "advance", ""),
    ],
)
def test_the_decision(live, canary, policy, action, reason):
    sides = figures(**{"requests": 3000, **live}), figures(**{"requests": 300, **canary})
    decision = decide(*sides, Policy(**policy), seconds=60)
    assert decision.action == action and reason in decision.reason


@pytest.mark.parametrize(
    ("ever", "reported", "action"), [(500, 1, "hold"), (500, 30, "advance"), (1, 0, "advance")]
)
def test_it_waits_for_outcomes_if_clients_report_them(ever, reported, action):
    live, canary = (figures(300, outcomes=(n, n)) for n in (min(ever, 90), reported))
    assert decide(live, canary, Policy(), 60, ever).action == action


def test_one_that_disagrees_and_has_good_outcomes_waits_for_a_person():
    live, canary = (figures(300, outcomes=(90, 90), agreement=(90, 9)) for _ in range(2))
    decision = decide(live, canary, Policy(), 60, outcomes_ever=90)
    assert decision.action == "hold" and "promoted by hand" in decision.reason


def test_a_canary_as_good_as_the_live_version_is_hardly_ever_rolled_back():
    rng, rolled_back = np.random.default_rng(0), 0
    for _ in range(60):
        live, canary = Figures(), Figures()
        for _look in range(60):
            for side, count in ((live, 27), (canary, 3)):
                for seconds in rng.lognormal(-4, 1, count).tolist():
                    side.add_answer(seconds, has_nan=rng.random() < 0.03)
                    side.outcomes.add(rng.random() < 0.8)
            if decide(live, canary, Policy(), 0).action == "rollback":
                rolled_back += 1
                break
    assert rolled_back <= 1


def test_the_intervals_hold_the_truth():
    rng, held = np.random.default_rng(0), []
    for _ in range(300):
        timed = Figures()
        for seconds in rng.exponential(0.01, 150).tolist():
            timed.add_answer(seconds)
        first, second = Mean(80, rng.binomial(80, 0.1)), Mean(500, rng.binomial(500, 0.04))
        truths = (
            (timed.latency(0.95), -0.01 * math.log(0.05)),
            (first.estimate(), 0.1),
            (difference(first, second), 0.06),
        )
        held.append([found.low <= truth <= found.high for found, truth in truths])
    assert all(0.92 <= share < 1 for share in np.mean(held, axis=0))
    assert figures(10).latency(0.99).high == math.inf


def test_the_last_minute_forgets():
    record = Record()
    for second in range(200):
        record.total.add_answer(0.01, has_nan=second < 100)
        record.tick(second)
    assert (record.recent.requests, record.recent.errors.total) == (60, 0)
    assert record.total.errors.total == 100


def test_keys_spread_evenly_and_anew_for_each_canary():
    keys = [b"user %d" % number for number in range(5000)]
    first, second = ({k for k in keys if place_of(k, "m", version) < 0.1} for version in (2, 3))
    assert 430 < len(first) < 570 and len(first & second) < 100


def test_the_breaker_opens_tries_and_closes():
    breaker = Breaker()
    for now in range(40):
        breaker.record("down" if now % 5 == 0 else None, now, now)
    assert breaker.admits(40)
    for _ in range(10):
        breaker.record("down", 40, 40)
    for _ in range(5):
        breaker.record(None, 39, 41)  # under way when it opened
    assert breaker.cause == "down" and not breaker.admits(41)
    assert breaker.admits(42) and not breaker.admits(42.1)
    breaker.record("still down", 42, 42)
    assert not breaker.admits(45)
    for now in (46, 47, 48):
        assert breaker.cause and breaker.admits(now)
        breaker.record(None, now, now)
    assert breaker.cause is None and breaker.admits(48) and breaker.admits(48)
