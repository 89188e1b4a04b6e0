"""Compatibility states and background compilation: what runs when, and that no call is lost.

The states come from a stand-in for OpenVINO's check; `test_providers.py` has real providers.
"""

import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import onnxsmith
from onnxsmith import BundleError, OnnxsmithWarning
from onnxsmith.cache import keys
from onnxsmith.cache.location import compiled_folder
from onnxsmith.engines import open_vino
from onnxsmith.engines.loading import get_engine
from onnxsmith.errors import EngineError
from onnxsmith.tasks.relative_error import answer_error

import toys

pytestmark = pytest.mark.filterwarnings("error::onnxsmith.OnnxsmithWarning")
FEEDS = {rows: {"x": toys.normal(rows, toys.FEATURES)} for rows in (1, 3)}
EXPECTED = {rows: toys.reference(toys.classifier(), feed) for rows, feed in FEEDS.items()}


def answers_in(session, rows=1):
    error = answer_error(EXPECTED[rows], session.run(None, FEEDS[rows]))
    assert error < 0.25
    return "int8" if error > 1e-4 else "fp32"


def kept():
    return {path.name for path in compiled_folder().glob("*-*/")}


@pytest.fixture
def gate(monkeypatch):
    """While it is clear, OpenVINO does not get to compile."""
    event, real = threading.Event(), get_engine("openvino").compile
    monkeypatch.setattr(
        get_engine("openvino"), "compile", lambda *given: event.wait(120) and real(*given)
    )
    yield event
    event.set()


@pytest.fixture
def says(int8_bundle, monkeypatch):
    """Fills the cache; then sets the verdict on those artifacts. Later ones are optimal."""
    real = get_engine("openvino").compile
    with monkeypatch.context() as patch:
        patch.setattr(get_engine("openvino"), "compile", lambda *given: real(*given) and ["old"])
        onnxsmith.compile(int8_bundle)

    def says(state):
        def check(recipe, written):
            if state == "fails":
                raise EngineError("the driver is busy")
            return state if written == "old" else "optimal"

        monkeypatch.setattr(get_engine("openvino"), "compatibility", check)

    return says


@pytest.mark.parametrize("policy", ["optimal", "supported"])
@pytest.mark.parametrize(
    ("state", "same_platform", "cache"),
    [
        ("optimal", True, "hit"),
        ("optimal", False, "hit"),
        ("not applicable", True, "hit"),
        ("not applicable", False, "miss"),
        ("unsupported", True, "miss"),
        ("unsupported", False, "miss"),
    ],
)
def test_the_states(int8_bundle, says, state, same_platform, cache, policy, monkeypatch):
    says(state)
    old, opened, real = kept(), set(), get_engine("openvino").load_compiled
    monkeypatch.setattr(
        get_engine("openvino"),
        "load_compiled",
        lambda at, *rest: opened.add(at.name) or real(at, *rest),
    )
    if not same_platform:
        monkeypatch.setattr(keys, "instruction_sets", lambda: ("sse2",))
    session = onnxsmith.load(int8_bundle, policy=policy)
    assert (session.info.cache, session.info.state) == (cache, "ready")
    assert answers_in(session) == answers_in(session, 3) == "int8"
    assert opened & old == (old if cache == "hit" else set())
    assert onnxsmith.load(int8_bundle).info.cache == "hit"


def test_what_prefers_recompilation_is_recompiled(int8_bundle, says):
    says("prefers recompilation")
    info = onnxsmith.load(int8_bundle).info
    assert (info.cache, info.cache_reason) == ("miss", "recompilation is preferred")


def test_the_supported_policy_reuses_it_meanwhile(int8_bundle, says, gate):
    says("prefers recompilation")
    session = onnxsmith.load(int8_bundle, policy="supported")
    assert (session.info.cache, session.info.state, session.wait(0)) == ("hit", "compiling", False)
    assert answers_in(session) == answers_in(session, 3) == "int8"
    gate.set()
    assert session.wait()
    assert (session.info.cache, session.info.state) == ("miss", "ready")
    assert answers_in(session) == "int8"
    assert onnxsmith.load(int8_bundle).info.cache == "hit"


def test_openvino_prefers_recompilation_for_another_thread_count(int8_bundle, gate):
    gate.set(), onnxsmith.compile(int8_bundle, threads=2), gate.clear()
    session = onnxsmith.load(int8_bundle, threads=1, policy="supported")
    assert session.info.cache_reason.startswith("the threads changed from 2 to 1")
    assert (answers_in(session), session.info.state) == ("int8", "compiling")
    gate.set(), session.wait()
    assert onnxsmith.load(int8_bundle, threads=1).info.cache == "hit"


@pytest.mark.parametrize("is_cached", [True, False])
def test_a_check_that_fails_runs_the_source_and_promotes_nothing(int8_bundle, says, is_cached):
    if not is_cached:
        shutil.rmtree(compiled_folder())
    before = kept()
    says("fails")
    with pytest.warns(OnnxsmithWarning, match="compatibility check failed .the driver is busy"):
        session = onnxsmith.load(int8_bundle)
    assert (answers_in(session), session.info.cache, kept()) == ("fp32", "off", before)
    with pytest.raises(BundleError, match="compatibility check failed"):
        onnxsmith.load(int8_bundle, strict=True)
    says("optimal")
    assert onnxsmith.load(int8_bundle).info.cache == ("hit" if is_cached else "miss")


def test_in_the_background_it_switches_without_losing_a_call(int8_bundle, gate):
    session = onnxsmith.load(int8_bundle, background=True)
    assert (session.info.state, session.info.precision) == ("compiling", "fp32")
    started = threading.Barrier(5)

    def call_through_the_switch(rows):
        seen = [answers_in(session, rows)]
        started.wait(120)
        while session.info.state == "compiling":
            seen.append(answers_in(session, rows))
        return [*seen, answers_in(session, rows)]

    with ThreadPoolExecutor(4) as pool:
        calls = pool.map(call_through_the_switch, (1, 1, 3, 3))
        started.wait(120), gate.set()
        for seen in calls:
            assert (seen[0], seen[-1], seen) == ("fp32", "int8", sorted(seen))
    info = session.info
    assert (info.state, info.precision, info.cache, info.fallback) == (
        "ready",
        "int8",
        "miss",
        None,
    )


def test_what_is_compiled_already_needs_no_background(int8_bundle):
    script = "import sys, onnxsmith; onnxsmith.load(sys.argv[1], background=True)"
    subprocess.run([sys.executable, "-c", script, int8_bundle], check=True)  # it ends its work
    session = onnxsmith.load(int8_bundle, background=True)
    assert (session.info.state, session.info.cache, answers_in(session)) == ("ready", "hit", "int8")


def test_a_failure_in_the_background(int8_bundle, monkeypatch):
    monkeypatch.delattr(open_vino, "_compilers")
    with pytest.warns(OnnxsmithWarning, match="Using onnxruntime fp32"):
        session = onnxsmith.load(int8_bundle, background=True)
        assert session.wait()
    assert (session.info.state, answers_in(session)) == ("ready", "fp32")
    assert "_compilers" in session.info.fallback
    session = onnxsmith.load(int8_bundle, background=True, strict=True)
    for attempt in (session.wait, lambda: answers_in(session)):
        with pytest.raises(BundleError, match="_compilers"):
            attempt()
    assert session.info.state == "failed"


def test_a_variant_that_waits_in_the_cache_outlives_its_bundle(int8_bundle, tmp_path, cli):
    onnxsmith.compile(bundle := shutil.copytree(int8_bundle, tmp_path / "bundle"))
    session = onnxsmith.load(bundle, strict=True)
    shutil.rmtree(bundle)
    cli("cache", "prune", "--max-size", "0")
    assert answers_in(session, 3) == "int8"


def test_a_cache_that_is_deleted_under_a_session(int8_bundle):
    onnxsmith.compile(int8_bundle)
    session = onnxsmith.load(int8_bundle, strict=True)
    shutil.rmtree(compiled_folder())
    assert answers_in(session) == answers_in(session, 3) == "int8"
    assert session.info.cache == "miss"


def test_a_damaged_cache_makes_no_call_and_no_background_load_wait(int8_bundle, gate):
    def damage(recipe):
        [name] = (each["name"] for each in artifacts if each["recipe"] == recipe)
        next(compiled_folder().glob(f"{name}-*/0.blob")).write_bytes(b"")

    gate.set()
    artifacts = onnxsmith.compile(int8_bundle)["artifacts"]
    damage("openvino int8-static")  # which only other shapes need
    assert "damaged" in onnxsmith.load(int8_bundle).info.cache_reason
    damage("openvino int8-static 1x64"), gate.clear()
    session = onnxsmith.load(int8_bundle, background=True)
    assert (session.info.state, answers_in(session)) == ("compiling", "fp32")
    gate.set(), session.wait()


def test_a_background_thread_that_dies_is_no_success(int8_bundle, monkeypatch):
    monkeypatch.delattr(open_vino, "_compilers")
    session = onnxsmith.load(int8_bundle, background=True)
    with pytest.raises(OnnxsmithWarning):  # which this file makes an error
        session.wait()
    assert (session.info.state, answers_in(session)) == ("failed", "fp32")
