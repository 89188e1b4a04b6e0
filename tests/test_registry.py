"""The registry's rules and gates, and what it survives."""

import json
import multiprocessing
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count
from pathlib import Path

import pytest
from interrupted import CHANGES, change_until
from msgspec.structs import replace

from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.measure.verdict import Drop
from onnxsmith.registry import database
from onnxsmith.registry.compatibility import misfits
from onnxsmith.registry.records import Policy
from onnxsmith.registry.registry import Registry
from onnxsmith.registry.shelf import digest_of

import toys
from serving import STORED, WHY, bundle, published, registry_of, scaler

STORED_REGISTRIES = Path(__file__).with_name("registries")


@pytest.fixture
def ask(cli, tmp_path, monkeypatch):
    """A `registry` command's JSON or, if it is to fail, its message."""
    monkeypatch.setenv("ONNXSMITH_REGISTRY", str(tmp_path / "registry"))

    def ask(*arguments, status=0):
        out, err = cli("registry", *arguments, "--json", status=status)
        return " ".join(err.split()) if status else json.loads(out)

    return ask


@pytest.fixture
def registry(tmp_path):
    return registry_of(tmp_path, m=[scaler(1), scaler(2), scaler(3)])


def states(model):
    return [each["state"] for each in model["versions"]]


def model_of(ports):
    return toys.model(f"g {ports} {{ y = Identity(x) z = Identity(x) }}")


def test_from_a_bundle_to_a_live_version(ask, cli, tmp_path):
    assert ask("list")["models"] == [] and not (tmp_path / "registry").exists()
    source = bundle(tmp_path / "b", scaler(1))
    limits = ("--max-drop=0.1%", "--max-memory=100GB")
    result = ask("publish", "m", source, *limits, "--reason", "a first try")
    assert [g["name"] for g in result["gates"]] == ["files", "runs", "drop", "memory"]
    assert (result["version"], result["new"]) == (1, True)
    assert "version 1 of m already" in cli("registry", "publish", "m", source).out
    shutil.rmtree(source)
    [version] = ask("promote", "m", "v1")["versions"]
    assert version["state"] == "live" and "outputs" in cli("inspect", version["path"]).out
    assert ask("promote", "m", 1)["change"] is None
    events = [(each["action"], each["reason"]) for each in ask("history", "m")["history"]]
    assert events == [("publish", "a first try"), ("promote", "")]


def test_each_gate_can_refuse(ask, registry, tmp_path):
    wider = model_of("(float[n, 3] x) => (float[n, 3] y)")
    drop = Drop("top-1", 500, 0.5, 0.49, 0.02, 0.01, 0.03, "proven", None)
    lossy = bundle(
        tmp_path / "lossy", wider, model_of("(float[n, 3] x) => (float[n, 3] y)"), drop=drop
    )
    limits = ("--max-drop=1.5%", "--max-latency=1s", "--max-memory=1MB")
    message = ask("publish", "m", lossy, *limits, status=1)
    for finding in (
        "ports (its input",
        "drop (2.00% of top-1",
        "memory (",
        "latency (not measured",
    ):
        assert finding in message
    assert "latency (" in ask("publish", "n", STORED / "text", "--max-latency=0.001ms", status=1)
    broken = scaler(4)
    broken.graph.node[0].op_type = "NoSuchOperator"
    assert "runs (" in ask("publish", "m", bundle(tmp_path / "broken", broken), status=1)
    next((tmp_path / "broken").glob("*/model.onnx")).write_bytes(b"cut short")
    assert "Copy the bundle again" in ask("publish", "m", tmp_path / "broken", status=1)
    assert len(registry.model("m").versions) == len(list(registry.folder.glob("bundles/*"))) == 3

    assert ask("publish", "m", lossy, "--max-drop=1.5pt", "--new-ports")["version"] == 4
    assert "--new-ports" in ask("promote", "m", 4, status=1)
    assert "same requests" in ask("promote", "m", 4, "--canary=5%", status=1)
    assert ask("promote", "m", 4, "--new-ports")["live"] == 4
    assert (
        ask("publish", "n", STORED / "text", "--max-latency=1m")["gates"][-1]["name"] == "latency"
    )


@pytest.mark.parametrize(
    ("ports", "misfit"),
    [
        ("(float[rows, columns] x) => (float[rows, columns] y)", None),
        ("(float[n, 2] x) => (float[n, 2] z, float[n, 2] y)", None),
        ("(float[1, 2] x) => (float[1, 2] y)", "its input is"),
        ("(double[n, 2] x) => (double[n, 2] y)", "its input is"),
        ("(float[n, 2] x, float[n] w) => (float[n, 2] y)", "a further input"),
        ("(float[n, 2] x) => (float[n, 2] z)", "lacks the output"),
        ("(float[n, 2] x) => (float[n, 5] y)", "its output is"),
    ],
)
def test_which_ports_suit_the_clients(tmp_path, ports, misfit):
    old = read_manifest(bundle(tmp_path / "old", scaler(1)))
    found = misfits(old, read_manifest(bundle(tmp_path / "new", model_of(ports))))
    assert misfit in found[0] if misfit else not found


def test_a_version_keeps_taking_images_or_text():
    text = read_manifest(STORED / "text")
    assert misfits(text, replace(text, preprocessing=None)) == ["it has no preprocessing for text"]


def test_rollback_retraces_the_promotions(ask, registry):
    for number in (2, 3):
        ask("promote", "m", number)
    assert ask("promote", "m", 1, "--canary=10%")["rollout"]["share"] == 0.1
    assert "roll it back first" in ask("promote", "m", 2, "--shadow", status=1)
    assert "use `rollback`" in ask("promote", "m", 3, status=1)
    assert ask("rollback", "m")["live"] == 3
    assert "give --from 3" in ask("rollback", "m", status=1)  # as if the server had been quicker
    assert ask("rollback", "m", "--from=1")["change"] is None
    assert [ask("rollback", "m", "--from=3")["live"] for _ in range(2)] == [2, 2]
    assert ask("rollback", "m")["live"] == 1
    assert "no earlier" in ask("rollback", "m", status=1)


def test_another_share_keeps_the_policy(ask, registry):
    ask("promote", "m", 2, "--canary=10%", "--manual", "--min-agreement=95%")
    policy = ask("promote", "m", 2, "--canary=50%", "--min-requests=7")["rollout"]["policy"]
    assert (policy["manual"], policy["min_agreement"], policy["min_requests"]) == (True, 0.95, 7)


def test_retiring_and_reclaiming(ask, registry, tmp_path):
    paths = [Path(each["path"]) for each in ask("list", "m")["models"][0]["versions"]]
    published(registry, "other", paths[2])
    ask("promote", "m", 2, "--shadow")
    for number in (1, 2):
        assert "is serving" in ask("retire", "m", number, status=1)
    ask("promote", "m", 2)
    ask("retire", "m", 1, "--successor=3")
    assert "is retired" in ask("retire", "m", 3, "--successor=1", status=1)
    assert states(ask("retire", "m", 3)) == ["retired", "live", "retired"]
    assert "no earlier" in ask("rollback", "m", status=1)
    assert "is retired" in ask("promote", "m", 1, status=1)
    (stranger := paths[0].with_name("notes")).mkdir()
    with registry.shelf.lease(paths[0].name):  # as a server that is still draining it does
        assert ask("prune") == {"freed": 0}
    assert ask("prune")["freed"] > 0
    assert [path.exists() for path in (*paths, stranger)] == [False, True, True, True]


def test_a_stale_decision_changes_nothing(registry):
    registry.roll_out("m", 2, "canary", 0.1, Policy(), WHY)
    step = registry.model("m").rollout.step
    assert registry.conclude("m", step, advance=True, why=WHY)
    for advance in (True, False):  # of a second server
        assert registry.conclude("m", step, advance=advance, why=WHY) is None
    assert registry.model("m").rollout.share == 0.25


def test_a_damaged_version_is_not_promoted_until_it_is_mended(ask, registry, tmp_path):
    stored = registry.shelf.path(registry.model("m").versions[2].digest)
    original = shutil.copytree(stored, tmp_path / "original")
    next(stored.glob("*/model.onnx")).unlink()
    assert "is damaged" in ask("promote", "m", 2, status=1)
    published(registry, "m", original)
    assert states(ask("promote", "m", 2)) == ["candidate", "live", "candidate"]


@pytest.mark.parametrize("name", ["'; DROP TABLE versions; --", "[red]é 日本%", "..\\m", "M"])
def test_a_name_stays_text(ask, cli, registry, name):
    published(registry, name, STORED / "text")
    assert {each["model"] for each in ask("list")["models"]} == {name, "m"}
    assert name in cli("registry", "promote", name, 1).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["promote", "n", 1], "It has 'm'"),
        (["promote", "m", 9], "newest is 3"),
        (["promote", "m", 2, "--canary=100%"], "both versions"),
        (["promote", "m", 2, "--canary=10"], "10%"),
        (["promote", "m", 2, "--manual"], "for a --canary"),
        (["promote", "m", 2, "--canary=1%", "--min-requests=0"], "1 or more"),
        (["retire", "m", 2, "--successor=2"], "its own"),
        (["publish", "a/b", "."], "cannot be a model's name"),
        (["publish", "a\nb", "."], "cannot be a model's name"),
        (["publish", "m", "absent"], "absent"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(ask, registry, arguments, message):
    before = registry.history("m")
    assert message in ask(*arguments, status=2) and registry.history("m") == before


def test_publishers_at_once_get_a_number_each(tmp_path):
    bundles = [bundle(tmp_path / f"b{factor}", scaler(factor)) for factor in range(6)]
    registry = Registry(tmp_path / "registry")

    def publish(path):
        CHANGES["publish"](registry, path)
        registry.prune()

    with ThreadPoolExecutor(len(bundles)) as pool:
        list(pool.map(publish, bundles * 2))
    versions = registry.model("m").versions
    assert list(versions) == [1, 2, 3, 4, 5, 6]
    assert not any(registry.shelf.fault(each.digest) for each in versions.values())


def facts(registry):
    """All but the times. Whatever is not retired must be whole."""
    found = []
    for model in registry.models():
        for version in model.versions.values():
            assert version.state == "retired" or not registry.shelf.fault(version.digest)
        versions = [replace(each, published="") for each in model.versions.values()]
        found += [versions, model.former, model.rollout, len(registry.history(model.name))]
    return found


@pytest.mark.parametrize(
    "change", [c if c == "publish" else pytest.param(c, marks=pytest.mark.full) for c in CHANGES]
)
def test_a_kill_at_any_moment_loses_nothing(tmp_path, change):
    start, new = registry_of(tmp_path, m=[scaler(n) for n in range(4)]), tmp_path / "new"
    start.promote("m", 2, WHY)
    start.retire("m", 4, None, WHY)
    bundle(new, scaler(9))

    def copy(name):
        if change != "first":
            shutil.copytree(start.folder, tmp_path / name)
        return Registry(tmp_path / name)

    before = facts(whole := copy("whole"))
    CHANGES[change](whole, new)
    whole.prune()
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["onnxsmith.registry.registry", "pytest"])
    for moment in count():
        registry = copy(f"killed at {moment}")
        process = forks.Process(target=change_until, args=(moment, change, registry.folder, new))
        process.start()
        process.join()
        if facts(registry) == before:
            CHANGES[change](registry, new)
        registry.prune()
        assert facts(registry) == facts(whole)
        kept, wanted = ({p.name for p in r.folder.glob("bundles/*")} for r in (registry, whole))
        assert kept == wanted
        if process.exitcode != -9:
            break
    assert process.exitcode == 0 and moment > 10


def stored_registry(folder, name):
    """Every later version must open these dumps, whole. Never make them anew."""
    for each in ("arrays", "text", "boxes"):
        shutil.copytree(STORED / each, folder / "bundles" / digest_of(STORED / each))
    with closing(sqlite3.connect(folder / database.FILE_NAME)) as connection:
        connection.executescript((STORED_REGISTRIES / f"{name}.sql").read_text(encoding="utf-8"))
    return Registry(folder)


def test_each_format_has_its_registry():
    formats = {f"format-{number + 1}" for number in range(len(database.MIGRATIONS))}
    assert {path.stem for path in STORED_REGISTRIES.iterdir()} == formats


@pytest.mark.parametrize("later", [(), (("ALTER TABLE versions ADD COLUMN note TEXT",),)])
def test_format_1_opens_whole(ask, tmp_path, monkeypatch, later):
    monkeypatch.setattr(database, "MIGRATIONS", (*database.MIGRATIONS, *later))
    registry = stored_registry(tmp_path / "registry", "format-1")
    [model] = ask("list")["models"]
    assert (model["model"], model["live"], model["rollback_to"]) == ("café", 3, 2)
    assert states(model) == ["retired", "candidate", "live", "candidate"]
    assert model["versions"][0]["successor"] == 2 and facts(registry)
    policy = Policy((0.4,), True, 7, 8, 0.02, 0.3, 0.04, 0.9)
    assert registry.model("café").rollout.policy == policy
    assert [each.reason for each in registry.history("café")] == ["why not"] * 9
    assert [ask("rollback", "café", f"--from={n}")["live"] for n in (4, 3)] == [3, 2]


@pytest.mark.parametrize(
    ("statement", "message"),
    [("PRAGMA user_version = 99", "Upgrade"), ("PRAGMA application_id = 1", "another program's")],
)
def test_a_database_that_it_does_not_know_is_left_alone(ask, registry, statement, message):
    with closing(sqlite3.connect(path := registry.folder / database.FILE_NAME)) as connection:
        connection.execute(statement)
    content = path.read_bytes()
    assert message in ask("prune", status=2) and path.read_bytes() == content


def test_no_bundle_is_reclaimed_without_the_database(ask, registry):
    (registry.folder / database.FILE_NAME).unlink()
    assert ask("prune") == {"freed": 0}
