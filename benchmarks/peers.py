"""What an engineer would try by hand, each as its own documentation describes it."""

import hashlib
import shutil
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from cases import BUDGET
from ctranslate2_peer import convert, on_ctranslate2
from scoring import read

from onnxsmith.engines.buckets import padded
from onnxsmith.execution.worker import WorkerError
from onnxsmith.host import this_host
from onnxsmith.measure.drop import Part, measure_drop

REFERENCE, CONTROL = "ONNX Runtime FP32", "NNCF, accuracy control"
TRANSFORMER_MODE = "NNCF, transformer mode"


@dataclass(frozen=True)
class Given:
    """What a peer has to go on: the same as our search."""

    graph: object
    calibration: object
    shapes: object
    task: object
    score: object
    has_attention: bool
    checkpoint: str | None


def on_onnx_runtime(graph, job):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = this_host().cores
    options.log_severity_level = 4
    return partial(onnxruntime.InferenceSession(graph, options).run, None)


def on_openvino(graph, job, shapes=None):
    import openvino

    model = openvino.Core().read_model(graph)
    if shapes:
        model.reshape({name: list(shape) for name, shape in shapes.items()})
    return _answering(_compiled(model))


def _compiled(model):
    import openvino

    return openvino.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": this_host().cores})


def _answering(compiled):
    request = compiled.create_infer_request()
    return lambda feed: list(request.infer(feed, share_inputs=True).to_tuple())


def on_openvino_at_shared_shapes(graph, job):
    return on_openvino(graph, job, job.split.shared_shapes)


def on_openvino_fixed(graph, job):
    """Texts are padded to the longest."""
    if job.split.shared_shapes:
        return on_openvino_at_shared_shapes(graph, job)
    feeds = [*job.split.calibration.feeds(), *job.split.held_out.feeds()]
    longest = max(array.shape[1] for feed in feeds for array in feed.values())
    return _padding(graph, job, lambda length: max(length, longest))


def on_openvino_in_buckets(graph, job):
    def bucket(length):
        step = 4 if length <= 32 else 8 if length <= 64 else 16
        return -(-length // step) * step

    return _padding(graph, job, bucket)


def _padding(graph, job, bucket):
    """A graph for each batch size and padded length, compiled when first needed."""
    names = [spec.name for spec in job.source.signature.inputs]
    compiled = cache(lambda shape: on_openvino(graph, job, dict.fromkeys(names, shape)))

    def answer(feed):
        rows, length = feed[names[0]].shape
        shape = (rows, bucket(length))
        outputs = compiled(shape)(padded(feed, dict.fromkeys(names, shape)))
        return [output[:, :length] if output.ndim == 3 else output for output in outputs]

    return answer


def _preprocessed(graph, target):
    from onnxruntime.quantization import quant_pre_process

    prepared = target.with_name("prepared.onnx")
    # Its symbolic shape inference fails on most graphs with a dynamic axis.
    quant_pre_process(graph, prepared, skip_symbolic_shape=True)
    return prepared


def quantize_static(given, target, per_channel_uint8=False):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = given.calibration.feeds()

        def get_next(self):
            return next(self.feeds, None)

    options = {}
    if per_channel_uint8:
        options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
        options["reduce_range"] = this_host().int8_saturates
    quantization.quantize_static(_preprocessed(given.graph, target), target, Reader(), **options)


def quantize_dynamic(given, target, per_channel=False):
    from onnxruntime import quantization

    options = {"per_channel": True, "reduce_range": this_host().int8_saturates}
    prepared = _preprocessed(given.graph, target)
    quantization.quantize_dynamic(prepared, target, **(options if per_channel else {}))


def optimize_transformer(given, target, per_channel=False):
    """ONNX Runtime's fusions for BERT and its kin, and then dynamic INT8."""
    import onnx
    import transformers
    from onnxruntime import quantization
    from onnxruntime.transformers.optimizer import optimize_model

    config = transformers.AutoConfig.from_pretrained(given.checkpoint)
    model = optimize_model(str(given.graph), "bert", config.num_attention_heads, config.hidden_size)
    model.save_model_to_file(str(fused := target.with_name("fused.onnx")))
    quantization.quantize_dynamic(
        fused,
        target,
        per_channel=per_channel,
        reduce_range=per_channel and this_host().int8_saturates,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )


def _for_nncf(given):
    import nncf
    import openvino

    model = openvino.Core().read_model(given.graph)
    if given.shapes:
        model.reshape({name: list(shape) for name, shape in given.shapes.items()})
    return model, nncf.Dataset(list(given.calibration.feeds()))


def quantize_nncf(given, target, transformer=False):
    import nncf
    import openvino

    mode = nncf.ModelType.TRANSFORMER if transformer else None
    quantized = nncf.quantize(*_for_nncf(given), model_type=mode)
    openvino.save_model(quantized, target, compress_to_fp16=False)


def _unshare_constants(model):
    """Accuracy control fails on a bias that two layers share."""
    from openvino import opset13

    for node in model.get_ordered_ops():
        if node.get_type_name() == "Constant":
            for number, reader in enumerate(list(node.output(0).get_target_inputs())[1:]):
                own = opset13.constant(node.data.copy(), name=f"{node.friendly_name}/{number}")
                reader.replace_source_output(own.output(0))


def quantize_nncf_with_accuracy_control(given, target):
    """It validates by the score that judges it later, on the calibration samples."""
    import nncf
    import openvino

    from onnxsmith.progress import Progress

    model, dataset = _for_nncf(given)
    _unshare_constants(model)
    calibration, scratch = given.calibration, target.parent
    expected = read(on_onnx_runtime(given.graph, None), given.task, calibration, scratch / "source")
    score = given.task.settle_score(given.score, expected, calibration, Progress())

    def validate(compiled, samples):
        samples = calibration.select(list(samples))
        # A new file each time, since mAP remembers what it has matched by the file's name.
        readings = read(_answering(compiled), given.task, samples, scratch / uuid.uuid4().hex)
        evidence = score.evidence(readings, readings, samples)
        if hasattr(evidence, "scores"):
            return float(evidence.scores(np.arange(evidence.count))[0])
        return measure_drop([Part(score.name, evidence)], BUDGET).candidate

    quantized = nncf.quantize_with_accuracy_control(
        model,
        dataset,
        nncf.Dataset(list(calibration), lambda sample: sample.feeds()[0]),
        validate,
        max_drop=BUDGET.amount,
        drop_type=nncf.DropType.RELATIVE,
        model_type=nncf.ModelType.TRANSFORMER if given.has_attention else None,
    )
    openvino.save_model(quantized, target, compress_to_fp16=False)


@dataclass(frozen=True)
class Peer:
    load: Callable
    build: Callable | None = None
    graph_of: str | None = None  # another peer, which builds it
    texts_only: bool = False

    @property
    def file_name(self):
        names = {on_onnx_runtime: "model.onnx", on_ctranslate2: "model.npz"}
        return names.get(self.load, "model.xml")


PEERS = {
    REFERENCE: Peer(on_onnx_runtime),
    "OpenVINO": Peer(on_openvino),
    "OpenVINO, fixed shapes": Peer(on_openvino_fixed),
    "quantize_static": Peer(on_onnx_runtime, quantize_static),
    "quantize_static, per-channel uint8": Peer(
        on_onnx_runtime, partial(quantize_static, per_channel_uint8=True)
    ),
    "quantize_dynamic": Peer(on_onnx_runtime, quantize_dynamic),
    "quantize_dynamic, per-channel": Peer(
        on_onnx_runtime, partial(quantize_dynamic, per_channel=True)
    ),
    "NNCF": Peer(on_openvino, quantize_nncf),
    TRANSFORMER_MODE: Peer(on_openvino, partial(quantize_nncf, transformer=True)),
    CONTROL: Peer(on_openvino, quantize_nncf_with_accuracy_control),
    "NNCF, length buckets": Peer(
        on_openvino_in_buckets, graph_of=TRANSFORMER_MODE, texts_only=True
    ),
    "transformer optimizer": Peer(on_onnx_runtime, optimize_transformer, texts_only=True),
    "transformer optimizer, per-channel": Peer(
        on_onnx_runtime, partial(optimize_transformer, per_channel=True), texts_only=True
    ),
    "CTranslate2": Peer(on_ctranslate2, convert, texts_only=True),
}


def peer_folder(case, job, name):
    """What is cached there, a failure too, holds for this model, data, CPU and libraries."""
    host = this_host()
    libraries = sorted(item for item in host.versions.items() if item[0] != "onnxsmith")
    given = (job.source.build.digest, job.split.digest)
    key = hashlib.sha256(repr((given, host.cpu, host.features, libraries)).encode()).hexdigest()[
        :12
    ]
    folder = case.folder / key / "".join(c if c.isalnum() else "-" for c in name)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def build_peer(case, job, name):
    """Its graph, or a sentence that says why there is none."""
    peer, source = PEERS[name], job.source
    if peer.graph_of:
        return build_peer(case, job, peer.graph_of)
    if peer.build is None:
        return source.build.graph
    folder = peer_folder(case, job, name)
    graph, failure = folder / peer.file_name, folder / "failure.txt"
    if not graph.exists() and not failure.exists():
        given = Given(
            source.build.graph,
            job.split.calibration,
            job.split.shared_shapes,
            job.task,
            job.score,
            source.traits.has_attention,
            case.checkpoint,
        )
        scratch = source.executor.new_folder()
        try:
            with source.executor.brief_worker() as worker:
                worker.call(60 * case.minutes, peer.build, given, scratch / peer.file_name)
        except WorkerError as error:
            failure.write_text(str(error), encoding="utf-8")
        else:
            for path in sorted(scratch.glob("model.*")):  # the weights before the graph
                shutil.move(path, folder)
    return graph if graph.exists() else failure.read_text(encoding="utf-8")
