import numpy as np
import pytest

from onnxsmith.errors import InputError
from onnxsmith.execution.clock import parse_time_limit
from onnxsmith.measure.timing import speed_ratio, time_in_turn


def test_blocks_take_turns_and_get_the_same_rounds():
    order = []
    blocks = [lambda n, name=name: order.append((name, n)) or 1.0 for name in "ab"]
    time_in_turn(blocks, seconds=-1, min_rounds=3)
    assert order == [("a", 0), ("b", 0), ("b", 1), ("a", 1), ("a", 2), ("b", 2)]


def test_a_changing_load_and_one_disturbed_round_do_not_move_the_ratio():
    load = np.linspace(1, 3, 11)
    times = load / 2
    times[4] *= 8
    ratio = speed_ratio(times, against=load)
    assert ratio.value == pytest.approx(2)
    assert ratio.is_clearly_faster


def test_noise_is_rarely_taken_for_speed():
    random = np.random.default_rng(0)
    races = (speed_ratio(*random.lognormal(0, 0.15, (2, 15))) for _ in range(500))
    assert sum(race.is_clearly_faster for race in races) < 40


@pytest.mark.parametrize(
    ("written", "seconds"), [("90s", 90), ("10m", 600), ("1h 30min", 5400), (45, 45), ("1.5", 1.5)]
)
def test_durations(written, seconds):
    assert parse_time_limit(written) == seconds


@pytest.mark.parametrize("written", ["", "soon", "-5s", "0", "10ms", float("nan")])
def test_what_is_no_duration(written):
    with pytest.raises(InputError, match="90s, 10m"):
        parse_time_limit(written)
