import os
import shutil
import signal
import subprocess
import threading
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

import onnxsmith  # first: it switches the engines' telemetry off
from onnxsmith.cli.main import main
from onnxsmith.evaluation.loaded_model import Timing
from onnxsmith.evaluation.timer import Timer
from onnxsmith.execution.executor import Executor
from onnxsmith.host import this_host
from onnxsmith.progress import Progress, reporting_to
from onnxsmith.search.regions import Regions
from onnxsmith.workflows.reporting import report_of

import toy_transformers
import toys
import warm_workers

ROOT = Path(__file__).parent.parent

# A shell starts background jobs with Ctrl-C ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


class Transcript(Progress):
    def __init__(self):
        super().__init__()
        self.said = []
        self.on_activity = lambda activity: None

    def press_ctrl_c_at(self, word):
        """Once, though several threads may report the word: a second press ends a job at once."""
        pressed = threading.Lock()

        def press(activity):
            if word in activity and pressed.acquire(blocking=False):
                signal.raise_signal(signal.SIGINT)

        self.on_activity = press

    def working_on(self, activity):
        self.on_activity(activity)

    def say(self, message):
        self.said.append(message)

    def show_warning(self, message):
        pass


@pytest.fixture
def transcript():
    with reporting_to(recorded := Transcript()):
        yield recorded


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("ONNXSMITH_CACHE", str(cache := tmp_path_factory.mktemp("cache")))
    for name in ("ONNXSMITH_ZOO_MANIFEST", "ONNXSMITH_ZOO_MIRROR"):
        monkeypatch.delenv(name, raising=False)
    yield
    shutil.rmtree(cache, ignore_errors=True)


@pytest.fixture(scope="session")
def fork_servers(tmp_path_factory):
    with closing(warm_workers.Servers(tmp_path_factory.mktemp("forks"))) as servers:
        yield servers


@pytest.fixture(autouse=True)
def warm(request, monkeypatch, fork_servers):
    """A job in the test's own process forks its workers from a server that outlives it."""
    modules = warm_workers.PYTORCH if request.node.get_closest_marker("exports") else ()

    def start_warm(executor, *arguments):
        start(executor, *arguments)
        if not executor.nodes:
            executor._fork_server = fork_servers.get(modules)

    if not request.node.get_closest_marker("cold"):
        start = Executor.__init__
        monkeypatch.setattr(Executor, "__init__", start_warm)


@pytest.fixture(autouse=True)
def brief_bundles(request, monkeypatch):
    """A report takes seconds, so the quick tests write none unless it is what they are about."""

    def checked(job, *more):
        page = report_of(job, *more)
        assert page, job.source.executor.progress.warnings
        return page

    is_wanted = any(map(request.node.get_closest_marker, ("full", "reports")))
    monkeypatch.setattr(
        "onnxsmith.workflows.optimize.report_of", checked if is_wanted else lambda *_: None
    )
    if not is_wanted:
        monkeypatch.setattr(Regions, "survey", lambda *_: ())


@pytest.fixture
def one_core(worker_id):
    """For long computing beside another test: an engine's threads spin while one of them waits."""
    if worker_id == "master" or not (cores := warm_workers.cores()):
        yield
        return
    os.sched_setaffinity(0, [cores[int(worker_id.removeprefix("gw")) % len(cores)]])
    this_host.cache_clear()
    yield
    os.sched_setaffinity(0, cores)
    this_host.cache_clear()


@pytest.fixture
def browser():
    """It can reach nothing but loopback."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        lacking("it needs Chromium")
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=chromium, args=[only_loopback])


@pytest.fixture
def optimize(tmp_path, transcript):
    def optimize(model, data, **options):
        return onnxsmith.optimize(model, data, output=tmp_path / "out", **options)

    return optimize


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def cli(*arguments, status=0):
        assert main(list(map(str, arguments))) == status, capfd.readouterr().err
        return capfd.readouterr()

    return cli


def fix_speeds(monkeypatch, speeds):
    """Replace the stopwatch, and nothing else: who wins must not depend on the machine's load.

    A candidate that `speeds` does not name runs at half the source's speed.
    """

    def speed(recipe):
        return 1 if str(recipe).endswith("(source)") else speeds.get(str(recipe), 0.5)

    def measure(timer, processes, length, speedup=1):
        return [[Timing(timer.seconds_per_call / speed(each.recipe))] * 9 for each in processes]

    monkeypatch.setattr(Timer, "measure", measure)
    monkeypatch.setattr(Timer, "batch_cost", lambda *_: 0.25)


@pytest.fixture
def speeds(monkeypatch):
    fix_speeds(monkeypatch, table := {})
    return table


@pytest.fixture
def int8_is_fast(monkeypatch):
    speeds = SimpleNamespace(get=lambda recipe, usual: 3 if "int8" in recipe else usual)
    fix_speeds(monkeypatch, speeds)


@pytest.fixture(scope="session")
def int8_bundle(tmp_path_factory):
    """The toy classifier: INT8 for one row, INT8 for any shape, then the source. Read only."""
    folder = tmp_path_factory.mktemp("int8")
    source = toys.save(toys.classifier(), folder / "source.onnx")
    with pytest.MonkeyPatch.context() as monkeypatch:
        fix_speeds(monkeypatch, {"openvino int8-static 1x64": 4, "openvino int8-static": 3})
        bundle = onnxsmith.optimize(
            source,
            toys.classifier_data(),
            output=folder / "toy.bundle",
            engines="openvino",
            precisions="int8",
            use_cache=False,
        )
    source.unlink()
    return bundle


@pytest.fixture(scope="session")
def kernel_bundle(tmp_path_factory):
    """A toy text encoder: the fused kernels, standard INT8, then the source. Read only."""
    folder = tmp_path_factory.mktemp("kernels")
    source = toys.text_folder(folder / "source", toy_transformers.sentence_encoder())
    (texts := folder / "texts.txt").write_text("\n".join(toys.sentences()))
    speeds = {"onnxruntime int8-kernels rewritten": 5, "onnxruntime int8-weights rewritten": 2}
    with pytest.MonkeyPatch.context() as monkeypatch:
        fix_speeds(monkeypatch, speeds)
        options = {"engines": "onnxruntime", "max_drop": "5%", "use_cache": False}
        return onnxsmith.optimize(source, texts, output=folder / "out", **options).path


def lacking(reason):
    (pytest.fail if os.environ.get("ONNXSMITH_REQUIRE_TEST_DATA") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def shared():
    folder = Path(os.environ.get("ONNXSMITH_TEST_DATA", ROOT.parent / "shared"))
    if not (folder / "data").is_dir():
        lacking(f"no real data in {folder}; point ONNXSMITH_TEST_DATA at it")
    return folder


@pytest.fixture
def software_vulkan(monkeypatch, tmp_path_factory):
    """For the processes that the test starts."""
    pytest.importorskip("onnxruntime_ep_webgpu", reason="`make test-full` installs it")
    if not (drivers := list(ROOT.glob("build/vulkan/share/vulkan/icd.d/lvp_*.json"))):
        lacking("it needs the software Vulkan that `make test-full` gets by micromamba")
    only_the_loader = tmp_path_factory.mktemp("vulkan")
    (only_the_loader / "libvulkan.so.1").symlink_to(ROOT / "build/vulkan/lib/libvulkan.so.1")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(only_the_loader), prepend=os.pathsep)
    monkeypatch.setenv("VK_ICD_FILENAMES", str(drivers[0]))
    monkeypatch.setenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")


@pytest.fixture(scope="session")
def build_cpp(tmp_path_factory):
    headers = ROOT / "build/headers/include"
    if not headers.is_dir() or not shutil.which("c++"):
        lacking("it needs a C++ compiler, and the headers that `make test-full` gets by micromamba")

    def build(source, *flags):
        built = tmp_path_factory.mktemp("built") / source.stem
        includes = ("-isystem", headers, "-isystem", headers / "onnxruntime/core/session")
        command = ["c++", "-std=c++17", "-Wall", "-Werror", *includes, source, "-o", built, *flags]
        subprocess.run(command, check=True)
        return built

    return build
