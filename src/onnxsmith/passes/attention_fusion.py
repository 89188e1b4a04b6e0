"""Whole attention blocks as single operators of ONNX Runtime, by its transformer optimizer."""

from pathlib import Path

from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.optimizer import optimize_model

from onnxsmith.errors import OnnxsmithError
from onnxsmith.model.graph_files import save_proto

_DOMAIN = "com.microsoft"
_FAMILY = "bert"  # its name for the patterns of transformer encoders
_NO_RUNTIME_REWRITES = 0  # those would tie the graph to this CPU


def fuse_attention(source: Path, target: Path) -> None:
    options = FusionOptions(_FAMILY)
    # By default it counts a mask's ones, which is wrong for padding on the left.
    options.use_raw_attention_mask(True)
    fused = optimize_model(
        str(source), _FAMILY, optimization_options=options, opt_level=_NO_RUNTIME_REWRITES
    )
    if not fused.get_nodes_by_op_type("Attention"):
        raise OnnxsmithError("the optimizer recognises no attention block")
    if all(opset.domain != _DOMAIN for opset in fused.model.opset_import):
        fused.model.opset_import.add(domain=_DOMAIN, version=1)
    save_proto(fused.model, target)
