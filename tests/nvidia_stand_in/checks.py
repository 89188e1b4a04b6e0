"""The TensorRT engine on the stand-in. `test_tensorrt.py` runs these, once for each library."""

import gc
import json
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import stand_in_driver as gpu
import stand_in_runtime as runtime

import onnxsmith
from onnxsmith import InputError, OnnxsmithError, OnnxsmithWarning
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.cache.location import timings_folder
from onnxsmith.engines.loading import load_runner
from onnxsmith.engines.nvidia.gpu import open_gpu
from onnxsmith.engines.nvidia.library import IS_RTX
from onnxsmith.engines.nvidia.running import MOST_CONTEXTS
from onnxsmith.engines.recipe import recipe_on
from onnxsmith.model.graph_files import declared_signature
from onnxsmith.model.shape_ranges import ShapeRange, parse_ranges
from onnxsmith.tasks.relative_error import answer_error

import toys

only_rtx = pytest.mark.skipif(not IS_RTX, reason="TensorRT-RTX's own")
only_eleven = pytest.mark.skipif(IS_RTX, reason="TensorRT 11's own")
ONE_TO_EIGHT = "x=1x64:2x64:8x64"


@pytest.fixture(autouse=True)
def nothing_leaks():
    gc.collect()
    for counter in (gpu.calls, gpu.failing, runtime.events, runtime.builds):
        counter.clear()
    open_gpu.cache_clear()
    before = [len(each) for each in (gpu.blocks, gpu.streams, gpu.graphs)]
    yield
    gpu.failing.clear()
    gc.collect()
    assert [len(each) for each in (gpu.blocks, gpu.streams, gpu.graphs)] == before
    assert not gpu.contexts()


@pytest.fixture
def model(tmp_path):
    return toys.save(toys.classifier(), tmp_path / "model.onnx")


def runner_of(path, *shapes):
    recipe = recipe_on("tensorrt", "fp32", profile=parse_ranges(shapes))
    return load_runner(path, recipe, declared_signature(path))


def is_right(run, rows, seed=0):
    feed = {"x": toys.normal(rows, 64, seed=seed)}
    return answer_error(toys.reference(toys.classifier(), feed), run(None, feed)) < 1e-5


@pytest.mark.parametrize(
    "name", ["Runtime", "ICudaEngine", "IExecutionContext", "IRuntimeConfig", "IRuntimeCache"]
)
def test_the_stand_in_has_only_calls_that_the_real_bindings_have(name):
    for member, own in vars(getattr(runtime, name)).items():
        if not member.startswith("_") and member != "content":
            documented = getattr(getattr(runtime.real, name), member).__doc__
            if callable(own):
                forms = re.findall(rf"{member}\((self.*?)\) ->", documented)
                names = own.__code__.co_varnames[: own.__code__.co_argcount]
                assert names in [tuple(re.findall(r"(\w+): ", form)) for form in forms]


def test_buffers_are_kept_and_grow_only_for_a_larger_shape(model):
    run = runner_of(model, ONE_TO_EIGHT)
    assert is_right(run, 4)
    allocated = gpu.calls["cuMemAlloc"], gpu.calls["cuMemAllocHost"]
    assert all(is_right(run, rows, seed) for seed, rows in enumerate((4, 1, 3, 4)))
    assert (gpu.calls["cuMemAlloc"], gpu.calls["cuMemAllocHost"]) == allocated == (2, 2)
    assert is_right(run, 8) and is_right(run, 2)
    assert (gpu.calls["cuMemAlloc"], gpu.calls["cuMemFree"], gpu.calls["cuGraphLaunch"]) == (
        4,
        2,
        0,
    )
    assert (runtime.events["deserialised"], runtime.events["contexts"]) == (1, 1)


def test_each_caller_at_a_time_gets_a_context_and_a_stream_up_to_a_limit(model, monkeypatch):
    run, together = runner_of(model, ONE_TO_EIGHT), threading.Barrier(MOST_CONTEXTS, timeout=60)
    execute = runtime.IExecutionContext.execute_async_v3

    def wait_for_the_others(context, stream):
        together.wait()
        return execute(context, stream)

    monkeypatch.setattr(runtime.IExecutionContext, "execute_async_v3", wait_for_the_others)
    with ThreadPoolExecutor(3 * MOST_CONTEXTS) as pool:
        assert all(pool.map(lambda n: is_right(run, 1 + n % 8, n), range(3 * MOST_CONTEXTS)))
    assert runtime.events["contexts"] == gpu.calls["cuStreamCreate"] == MOST_CONTEXTS


def test_callers_wait_where_the_gpu_has_no_room_for_another_context(model, monkeypatch):
    run, refused = runner_of(model, ONE_TO_EIGHT), threading.Event()
    execute = runtime.IExecutionContext.execute_async_v3
    monkeypatch.setattr(runtime.ICudaEngine, "create_execution_context", lambda *_: refused.set())
    monkeypatch.setattr(
        runtime.IExecutionContext,
        "execute_async_v3",
        lambda *both: refused.wait(60) and execute(*both),
    )
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda n: is_right(run, 1 + n % 8, n), range(16)))


def test_a_fault_of_the_device_is_not_blamed_on_the_input(model, monkeypatch):
    session = onnxsmith.load(model, engine="tensorrt", shapes=ONE_TO_EIGHT, strict=True)
    monkeypatch.setenv("STAND_IN_FAULT", "execute")
    with pytest.raises(OnnxsmithError, match=r"has failed: .*illegal memory") as caught:
        is_right(session.run, 1)
    assert caught.type is not InputError
    del caught


@only_eleven
@pytest.mark.parametrize(
    ("fault", "launches"), [("", 5), ("capture", 0), ("cuGraphInstantiate", 0)]
)
def test_fixed_shapes_run_as_a_cuda_graph_if_they_can(model, monkeypatch, fault, launches):
    monkeypatch.setenv("STAND_IN_FAULT", fault)
    gpu.failing[fault] = gpu.RESULT.CUDA_ERROR_OUT_OF_MEMORY
    run = runner_of(model, "x=3x64")
    assert gpu.calls["cuStreamBeginCapture"] == 1
    assert all(is_right(run, 3, seed) for seed in range(5))
    assert (gpu.calls["cuStreamBeginCapture"], gpu.calls["cuGraphLaunch"]) == (1, launches)


@only_rtx
def test_rtx_captures_its_own_graphs_and_compiles_its_kernels_once(model):
    for cache in ("miss", "hit"):
        session = onnxsmith.load(model, engine="tensorrt", shapes="x=3x64", strict=True)
        assert is_right(session.run, 3) and session.info.cache == cache
    assert runtime.events["specialised at once"] == 1
    assert (runtime.events["kernels compiled"], gpu.calls["cuStreamBeginCapture"]) == (1, 0)
    run = runner_of(model, "x=3x64")
    assert run._pool._config.cuda_graph_strategy == runtime.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE


def suppression(tmp_path):
    text = """g (float[1, 40, 4] boxes, float[1, 1, 40] scores) => (int64[n, 3] kept) {
        kept = NonMaxSuppression(boxes, scores, most, overlap, least)
    }"""
    built = toys.model(text, most=[40], overlap=[0.5], least=[0.5])
    boxes = np.float32([[[at, 0, at + 1, 1] for at in range(40)]])
    feeds = {
        n: {"boxes": boxes, "scores": np.float32([[np.arange(40) < n]])} for n in (3, 40, 0, 5)
    }
    return toys.save(built, tmp_path / "nms.onnx"), feeds


def test_an_output_whose_shape_depends_on_the_data(tmp_path):
    path, feeds = suppression(tmp_path)
    run = runner_of(path)
    for count, feed in feeds.items():
        [kept] = run(None, feed)
        assert (kept.shape, sorted(kept[:, 2])) == ((count, 3), list(range(count)))
    assert not gpu.calls["cuStreamBeginCapture"]


def test_no_memory_for_such_an_output_is_named(tmp_path):
    path, feeds = suppression(tmp_path)
    (run := runner_of(path))(None, feeds[3])
    gpu.failing["cuMemAlloc"] = gpu.RESULT.CUDA_ERROR_OUT_OF_MEMORY
    with pytest.raises(OnnxsmithError, match="cuMemAlloc failed with CUDA_ERROR_OUT_OF_MEMORY"):
        run(None, feeds[40])


def test_doubles_empty_tensors_and_an_output_on_the_host(tmp_path):
    text = "g (double[n] x) => (double[n] y, int64[1] on_host) {y = Neg(x) on_host = Shape(x)}"
    path = toys.save(toys.model(text), tmp_path / "m.onnx")
    profile = (ShapeRange("x", (0,), (1,), (4,)),)
    run = load_runner(
        path, recipe_on("tensorrt", "fp32", profile=profile), declared_signature(path)
    )
    for x in (np.zeros(0), np.array([1.5, 2])):
        y, shape = run(None, {"x": x})
        assert (y.dtype, y.tolist(), shape.tolist()) == (np.float64, (-x).tolist(), [len(x)])


@pytest.mark.parametrize(
    "name", ["cuMemAlloc", "cuMemAllocHost", "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "execute"]
)
def test_a_failure_at_any_step_is_named_and_the_next_call_works(model, monkeypatch, name):
    run = runner_of(model, ONE_TO_EIGHT)
    assert is_right(run, 1)
    gpu.failing[name] = gpu.RESULT.CUDA_ERROR_UNKNOWN
    monkeypatch.setenv("STAND_IN_FAULT", name)
    with pytest.raises(OnnxsmithError, match=f"{name} failed with|illegal memory access"):
        is_right(run, 8)
    gpu.failing.clear()
    monkeypatch.delenv("STAND_IN_FAULT")
    assert is_right(run, 8) and is_right(run, 1)


def test_a_shape_outside_the_profile_falls_back_or_fails_under_strict(model):
    session = onnxsmith.load(model, engine="tensorrt", shapes=ONE_TO_EIGHT)
    assert is_right(session.run, 8) and (session.info.engine, session.info.fallback) == (
        "tensorrt",
        None,
    )
    message = f"the shape 9x64 lies outside its profile, {ONE_TO_EIGHT}"
    with pytest.warns(OnnxsmithWarning, match=f"{message}. Such calls run on onnxruntime"):
        assert is_right(session.run, 9)
    session = onnxsmith.load(model, engine="tensorrt", shapes=ONE_TO_EIGHT, strict=True)
    with pytest.raises(InputError, match=message):
        is_right(session.run, 9)
    assert is_right(session.run, 8)


def test_the_options_reach_the_builder(cli, model):
    options = ["workspace=64MiB", "optimization-level=5", "timing_iterations=4"]
    flags = [word for option in options for word in ("--engine-option", option)]
    cli("compile", model, "--engine", "tensorrt", "--shape", ONE_TO_EIGHT, *flags)
    [config] = runtime.builds
    assert config.get_memory_pool_limit(runtime.MemoryPoolType.WORKSPACE) == 64 << 20
    assert (config.builder_optimization_level, config.avg_timing_iterations) == (5, 4)
    assert not config.get_flag(runtime.BuilderFlag.TF32)
    assert list(map(tuple, config.profiles[0].get_shape("x"))) == [(1, 64), (2, 64), (8, 64)]


@only_eleven
def test_the_timing_cache_is_kept_between_builds_unless_it_is_damaged(model):
    for rows in (1, 2, 3, 4):
        onnxsmith.compile(model, engine="tensorrt", shapes=f"x={rows}x64")
        if rows == 3:
            [kept] = timings_folder().iterdir()
            kept.write_bytes(kept.read_bytes()[:-1])
    assert [build.timings for build in runtime.builds] == [
        [b""],
        [b"timed;"],
        [b"timed;" * 2],
        [b""],
    ]


@pytest.mark.parametrize(("name", "part"), [("GPU", "GPU"), ("DRIVER", "driver")])
def test_another_gpu_or_driver_is_a_miss_unless_the_library_vouches(model, monkeypatch, name, part):
    onnxsmith.compile(model, engine="tensorrt", shapes=ONE_TO_EIGHT)
    monkeypatch.setenv(f"STAND_IN_{name}", "13010")
    open_gpu.cache_clear()
    info = onnxsmith.load(model, engine="tensorrt", shapes=ONE_TO_EIGHT, strict=True).info
    assert info.cache == ("hit" if IS_RTX else "miss")
    assert info.cache_reason.startswith(f"the {part} changed from")


@only_rtx
@pytest.mark.parametrize(("target", "builds"), [("sm89", 1), ("sm120", 2)])
def test_a_build_for_a_target_is_taken_by_such_a_gpu(model, tmp_path, target, builds):
    onnxsmith.compile(model, tmp_path / "fleet", target=target, shapes=ONE_TO_EIGHT)
    options = {"engine": "tensorrt", "shapes": ONE_TO_EIGHT, "strict": True}
    session = onnxsmith.load(model, remote=tmp_path / "fleet", **options)
    assert is_right(session.run, 2) and len(runtime.builds) == builds


@only_rtx
def test_a_validity_check_that_fails_runs_the_source(model, monkeypatch):
    onnxsmith.compile(model, engine="tensorrt", shapes=ONE_TO_EIGHT)
    monkeypatch.setenv("STAND_IN_FAULT", "validity")
    with pytest.warns(OnnxsmithWarning, match="compatibility check failed"):
        info = onnxsmith.load(model, engine="tensorrt", shapes=ONE_TO_EIGHT).info
    assert info.engine == "onnxruntime"


@only_eleven
def test_eleven_builds_for_no_other_gpu(model, tmp_path):
    with pytest.raises(InputError, match="only for the GPU that it runs on"):
        onnxsmith.compile(model, tmp_path / "fleet", target="sm89", shapes=ONE_TO_EIGHT)


def test_each_gpu_is_listed(cli, monkeypatch):
    monkeypatch.setenv("STAND_IN_GPU", "Twin")
    found = {each["name"]: each for each in json.loads(cli("engines", "--json").out)["engines"]}
    assert [found[name]["hardware"] for name in ("tensorrt", "tensorrt:gpu.1")] == ["Twin"] * 2


def info_elsewhere(bundle, **environment):
    script = "import onnxsmith, sys; print(onnxsmith.load(sys.argv[1]).info)"
    command = [sys.executable, "-c", script, bundle]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_a_search_ends_in_a_bundle_that_knows_its_gpu(model, tmp_path, speeds, cli, monkeypatch):
    monkeypatch.setenv("STAND_IN_LOG", str(log := tmp_path / "builds"))
    speeds |= {"tensorrt fp16 1x64": 9, "tensorrt fp16": 8, "tensorrt fp32 1x64": 4}
    np.savez(tmp_path / "data.npz", **toys.classifier_data())
    said = cli("optimize", model, "--data", "data.npz", "--engine", "tensorrt", "-o", "out").out
    manifest = read_manifest(bundle := tmp_path / "out")
    shipped = [str(variant.recipe) for variant in manifest.variants]
    assert shipped == ["tensorrt fp16 1x64", "tensorrt fp16", "onnxruntime fp32 (source)"]
    tried = {str(trial.recipe): trial for trial in manifest.trials if trial.recipe.device == "gpu"}
    assert (
        0 < tried["tensorrt fp16"].distance < tried["tensorrt int8-symmetric 1x64"].distance < 0.1
    )
    assert len(log.read_text().splitlines()) == len(tried) + 1  # each once, and the tiny model
    assert "It runs on Stand-in GPU" in said and "tensorrt takes x=1x64:1x64:8x64" in said
    session = onnxsmith.load(bundle, strict=True)
    assert (session.info.engine, session.info.measured_here) == ("tensorrt", True)
    assert session.run(None, {"x": toys.normal(8, 64)})[0].shape == (8, 4)
    assert "made on other hardware: Stand-in GPU" in info_elsewhere(bundle, STAND_IN_GPU="Other")
    without = info_elsewhere(bundle, STAND_IN_GPU="none")
    assert "engine='onnxruntime'" in without and "CUDA_ERROR_NO_DEVICE" in without
    if IS_RTX:
        assert len(onnxsmith.compile(bundle, tmp_path / "fleet", target="sm75")["artifacts"]) == 2


@only_eleven
def test_int8_is_mixed_with_fp16_where_it_loses_too_much(tmp_path, speeds, transcript):
    speeds |= {"tensorrt int8-symmetric 1x32": 9, "tensorrt fp16 1x32": 2}
    speeds |= {f"tensorrt int8-symmetric 1x32 float={count}": 8 for count in (1, 2, 3)}
    data = {"x": toys.normal(200, 32)}
    options = {"engines": "tensorrt", "max_drop": "8%", "task": "outputs"}
    bundle = onnxsmith.optimize(toys.fragile_chain(), data, output=tmp_path / "out", **options)
    manifest = read_manifest(bundle.path)
    assert "fragile" in manifest.variants[0].recipe.float_layers
    assert all(each.is_estimated and each.milliseconds_saved > 0 for each in manifest.regions)


@only_eleven
def test_gathers_take_over_from_a_wrong_grid_sample(tmp_path, speeds, transcript, monkeypatch):
    monkeypatch.setenv("STAND_IN_FAULT", "GridSample")
    speeds |= {"tensorrt fp32": 9, "tensorrt fp32 gathers": 2}
    text = """g (float[1, 2, 6, 6] x) => (float[1, 2, 6, 6] y) {
        offsets = Conv(x, w)
        grid = Transpose<perm=[0, 2, 3, 1]>(offsets)
        y = GridSample<align_corners=0>(x, grid)
    }"""
    model, data = toys.model(text, w=toys.normal(2, 2, 1, 1) / 3), {"x": toys.normal(60, 2, 6, 6)}
    options = {"engines": "tensorrt", "precisions": "fp32", "task": "outputs"}
    bundle = onnxsmith.optimize(model, data, output=tmp_path / "out", **options)
    assert str(read_manifest(bundle.path).variants[0].recipe) == "tensorrt fp32 gathers"
