"""Whatever happens to the compile cache, the answers are right and the cache heals."""

import json
import os
import random
import shutil
import subprocess
import sys
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

import onnxsmith
from onnxsmith import InputError, OnnxsmithWarning
from onnxsmith.cache import keys
from onnxsmith.cache.location import compiled_folder
from onnxsmith.engines.catalogue import CPU_ENGINES
from onnxsmith.engines.loading import get_engine
from onnxsmith.quantities import parse_size
from onnxsmith.tasks.relative_error import answer_error

import cache_trials
import toys

pytestmark = pytest.mark.filterwarnings("error::onnxsmith.OnnxsmithWarning")
on_each_engine = pytest.mark.parametrize("engine", CPU_ENGINES)


@pytest.fixture
def model(tmp_path):
    return toys.save(toys.classifier(), tmp_path / "my modèle.onnx")


def loaded(model, seed=0, **options):
    """`info`, of a session that answers as the classifier of that seed does."""
    session = onnxsmith.load(model, strict=True, **options)
    expected = toys.reference(toys.classifier(seed=seed), cache_trials.FEED)
    assert answer_error(expected, session.run(None, cache_trials.FEED)) < 1e-5
    return session.info


def command(trial, model, engine):
    return [sys.executable, cache_trials.__file__, trial, model, engine]


def reports(trial, model, engine):
    lines = subprocess.check_output(command(trial, model, engine), timeout=240).splitlines()
    found = [json.loads(line) for line in lines]
    expected = toys.reference(toys.classifier(), cache_trials.FEED)
    assert all(answer_error(expected, [np.float32(each["answer"])]) < 1e-5 for each in found)
    return found


def artifacts(root=None):
    return [path for path in (root or compiled_folder()).glob("*-*-*") if path.is_dir()]


@on_each_engine
def test_the_second_load_compiles_nothing(model, engine, monkeypatch):
    first = loaded(model, engine=engine)
    assert (first.cache, first.cache_reason) == ("miss", "the cache has nothing for this model")
    for name in ("compile", "load"):
        monkeypatch.setattr(get_engine(engine), name, None)
    second = loaded(shutil.copy(model, model.with_name("renamed.onnx")), engine=engine)
    assert (second.engine, second.cache, second.cache_reason) == (engine, "hit", None)


def test_another_engine_is_just_another_recipe(model):
    loaded(model, engine="openvino")
    assert loaded(model).cache_reason == "the recipe changed"


def test_without_the_cache_nothing_is_written(model):
    assert loaded(model, use_cache=False).cache == "off"
    assert not compiled_folder().exists()


def test_a_warm_start_does_not_import_onnx(model, int8_bundle):
    loaded(model), onnxsmith.load(int8_bundle)
    script = "import sys, onnxsmith; [*map(onnxsmith.load, sys.argv[1:])]; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script, model, int8_bundle]).split()
    assert not {b"onnx", b"onnx_ir", b"httpx2", b"PIL", b"rich"} & set(imported)


@on_each_engine
@pytest.mark.parametrize("external", [False, True])
def test_other_weights_under_the_same_name_size_and_time(tmp_path, engine, external):
    path, graphs = tmp_path / "served" / "model.onnx", set()
    for seed, cache in ((0, "miss"), (1, "miss"), (0, "hit"), (1, "hit")):
        shutil.rmtree(path.parent, ignore_errors=True)
        toys.save(toys.classifier(seed=seed), path, save_as_external_data=external, location="w")
        for file in path.parent.iterdir():
            os.utime(file, (1e9, 1e9))
        graphs.add(path.read_bytes())
        info = loaded(path, seed, engine=engine)
        assert info.cache == cache
        if (seed, cache) == (1, "miss"):
            assert info.cache_reason == f"the {'weights' if external else 'graph'} changed"
    assert len(graphs) == (1 if external else 2)


def test_a_model_that_changes_while_it_is_compiled_is_not_kept(model, monkeypatch):
    engine = get_engine("onnxruntime")
    real = engine.compile

    def overtaken(*arguments):
        toys.save(toys.classifier(seed=1), model)
        return real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="has changed since"):
        patch.setattr(engine, "compile", overtaken)
        loaded(model)
    assert loaded(toys.save(toys.classifier(), model)).cache == "miss"


@on_each_engine
@pytest.mark.parametrize(
    "part", ["recipe", "options", "engine", "CPU", "instruction sets", "system", "cache layout"]
)
def test_each_part_of_the_key_counts_and_the_miss_names_it(model, engine, part, monkeypatch):
    loaded(model, engine=engine)
    module, options = get_engine(engine), {}
    settings, platform, host = module.settings, module.platform, keys.this_host()
    with monkeypatch.context() as patch:
        match part:
            case "recipe":
                options = {"shapes": "x=2x64"}
            case "options":
                patch.setattr(module, "settings", lambda r: settings(r) | {"PERF_COUNT": "NO"})
            case "engine":
                patch.setattr(module, "platform", lambda r: platform(r) | {"engine": "newer"})
            case "CPU":
                patch.setattr(keys, "this_host", lambda: replace(host, cpu="Another"))
            case "instruction sets":
                patch.setattr(keys, "instruction_sets", lambda: ("sse2",))
            case "system":
                patch.setattr(keys.platform, "system", lambda: "Plan 9")
            case "cache layout":
                patch.setattr(keys, "LAYOUT", 0)
        info = loaded(model, engine=engine, **options)
        assert info.cache == "miss"
        assert info.cache_reason.startswith(f"the {part} changed")
        assert loaded(model, engine=engine, **options).cache == "hit"
    assert loaded(model, engine=engine).cache == "hit"


@on_each_engine
def test_the_key_holds_the_engines_real_version(model, engine, cli):
    loaded(model, engine=engine)
    [entry] = json.loads(cli("cache", "list", "--json").out)["entries"]
    assert get_engine(engine).version() in entry["key"]["engine"]


def test_openvino_held_to_older_instructions_compiles_anew(model, monkeypatch):
    loaded(model, engine="openvino")
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert [each["cache"] for each in reports("race", model, "openvino")].count("miss") == 1


@on_each_engine
def test_any_flipped_bit_or_cut_or_lost_file_heals(model, engine):
    chance = random.Random(0)

    def flip(path):
        content = bytearray(path.read_bytes())
        content[chance.randrange(len(content))] ^= 1 << chance.randrange(8)
        path.write_bytes(content)

    def cut(path):
        os.truncate(path, chance.randrange(path.stat().st_size - 1))

    def files():
        records = compiled_folder().glob("*-*.json")
        return [*sorted(artifacts()[0].iterdir()), *records]

    loaded(model, engine=engine)
    for damage in (*[flip] * 6, cut, cut, Path.unlink):
        for number in range(len(files())):
            damage(path := files()[number])
            was_lost = not path.exists() and path.suffix == ".json"
            info = loaded(model, engine=engine)
            assert info.cache == "miss"
            assert was_lost or "damaged" in info.cache_reason
            assert loaded(model, engine=engine).cache == "hit"
            assert len(artifacts()) == 1
        damage(next(compiled_folder().glob("*.model.json")))
        assert loaded(model, engine=engine).cache == "hit"


def test_one_models_metadata_under_anothers_name_is_not_believed(model, tmp_path):
    loaded(model)
    [ours] = compiled_folder().glob("*-*.json")
    loaded(toys.save(toys.classifier(seed=1), tmp_path / "other.onnx"), seed=1)
    [theirs] = set(compiled_folder().glob("*-*.json")) - {ours}
    shutil.copy(theirs, ours)
    assert loaded(model).cache == "miss"


@pytest.mark.full
@on_each_engine
@pytest.mark.parametrize("trial", ["killed", "disk_full"])
def test_a_writer_that_is_stopped_at_each_step(model, engine, trial):
    found = reports(trial, model, engine)
    steps = {folder: list(loads) for folder, loads in groupby(found, itemgetter("folder"))}
    assert len(steps) > 15
    assert {loads[-2]["cache"] for loads in steps.values()} == {"hit", "miss"}
    for folder, loads in steps.items():
        assert (loads[-1]["cache"], loads[-1]["warnings"]) == ("hit", [])
        assert len(artifacts(Path(folder, "compiled"))) == 1
    if trial == "disk_full":
        assert {len(loads) for loads in steps.values()} == {3}
        assert any("No space left" in str(each["warnings"]) for each in found)


@on_each_engine
def test_writes_that_the_system_cuts_off(model, engine):
    *cut_off, healing, healed = reports("files_limited", model, engine)
    assert ["cannot be cached" in str(each["warnings"]) for each in cut_off] == [True] * 3
    assert (healing["cache"], healed["cache"], len(artifacts())) == ("miss", "hit", 1)


@on_each_engine
def test_of_eight_processes_one_compiles(model, engine):
    found = reports("race", model, engine)
    assert sorted(each["cache"] for each in found) == ["hit"] * 7 + ["miss"]
    assert sum(each["compilations"] for each in found) == 1


@on_each_engine
def test_a_read_only_cache_is_used_and_does_no_harm(model, engine):
    *_, filled, empty = reports("read_only", model, engine)
    assert (filled["cache"], filled["warnings"], empty["cache"]) == ("hit", [], "miss")
    assert "Permission denied" in empty["warnings"][0]


def test_a_file_in_the_place_of_the_cache(model, monkeypatch):
    monkeypatch.setenv("ONNXSMITH_CACHE", str(model))
    with pytest.warns(OnnxsmithWarning, match="cannot be cached"):
        assert loaded(model).cache == "miss"


def test_eviction_takes_the_least_recently_used_and_spares_what_is_in_use(
    tmp_path, monkeypatch, cli
):
    def kept():
        entries = json.loads(cli("cache", "list", "--json").out)["entries"]
        assert len(artifacts()) == len(entries)
        return {int(Path(entry["model"]).stem): entry["in_use"] for entry in entries}

    models = [toys.save(toys.classifier(seed=n), tmp_path / f"{n}.onnx") for n in range(5)]
    monkeypatch.setenv("ONNXSMITH_CACHE_LIMIT", "120kB")  # three of them
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command("hold", models[0], "onnxruntime"), **pipes) as holder:
        holder.stdout.readline()
        for seed in (1, 2, 1, 3):
            loaded(models[seed], seed)
        assert kept() == {0: True, 1: False, 3: False}
        session = onnxsmith.load(models[1])
        (foreign := compiled_folder() / "notes.json").touch()
        assert "1 removed, 2 kept" in cli("cache", "prune", "--max-size", "0").out
        holder.kill()
    assert kept() == {0: False, 1: True}
    del session
    cli("cache", "prune", "--max-size", "0")
    assert (kept(), foreign.exists()) == ({}, True)
    assert not list((compiled_folder() / "locks").iterdir())


def test_verify_finds_and_removes_damage(model, cli):
    assert "0 whole, 0 damaged" in cli("cache", "verify").out
    for engine in CPU_ENGINES:
        cli("compile", model, "--engine", engine)
    assert "my modèle.onnx" in cli("cache", "list").out
    os.truncate(next(compiled_folder().glob("*/0.blob")), 100)
    assert "0.blob does not match its checksum; removed" in cli("cache", "verify", status=1).out
    assert json.loads(cli("cache", "verify", "--json").out) == {"whole": 1, "damaged": []}
    assert len(artifacts()) == 1


@pytest.mark.parametrize(
    ("written", "size"),
    [("0", 0), ("500MB", 5e8), (" 1.5 gb ", 1.5e9), ("2G", 2e9), ("1KiB", 1024), ("7B", 7)],
)
def test_sizes_as_people_write_them(written, size):
    assert parse_size(written, "It") == size


@pytest.mark.parametrize("written", ["10", "-1GB", "1,5GB", "GB", "1e3MB", "", "9" * 400 + "GB"])
def test_a_size_that_is_not_clear_is_refused(written):
    with pytest.raises(InputError, match="with its unit"):
        parse_size(written, "It")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, "optimize` makes other precisions"),
        ({"precision": "bf16"}, "onnxruntime runs this model in fp32 here"),
        ({"engine": "tvm"}, "Unknown engine"),
        ({"shapes": "x=1x3"}, "cannot take it"),
        ({"policy": "any"}, "Unknown policy"),
        ({"remote": "ftp://127.0.0.1/x"}, "neither a path nor"),
        ({"remote": "folder", "use_cache": False}, "Leave out one"),
    ],
)
def test_options_that_cannot_be_met(model, options, message):
    with pytest.raises(InputError, match=message):
        onnxsmith.load(model, **options)
