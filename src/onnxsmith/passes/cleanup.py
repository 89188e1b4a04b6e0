"""Rewrites that keep a graph's meaning: folding, dead nodes, fusions, a newer opset."""

from contextlib import suppress
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as ir_passes
from onnxscript import optimizer, rewriter, version_converter
from onnxscript.rewriter.rules import common as rules

from onnxsmith.passes.base import Pass
from onnxsmith.passes.fp16.widening import widen
from onnxsmith.passes.naming import name_layers

# Per-channel quantization needs 13; from 17 on, engines can fuse a layer normalisation.
LEAST_OPSET = 17
_ROUNDS = 3  # a rewrite can make more to fold, and the other way round


class Clean(Pass):
    def call(self, model: ir.Model) -> ir.passes.PassResult:
        if self.context.widens:
            ir_passes.InlinePass()(model)
            widen(model)
        clean_model(model)
        return ir.passes.PassResult(model, modified=True)


def clean_model(model: ir.Model) -> None:
    # Weights that are listed as inputs could be overridden, so no pass would fold them.
    ir_passes.RemoveInitializersFromInputsPass()(model)
    own_opset = model.opset_imports.get("", LEAST_OPSET)
    # Upgrading the first form of Scan takes the batch axis off its inputs.
    has_old_scan = own_opset < 9 and any(n.op_type == "Scan" for n in model.graph.all_nodes())
    if own_opset < LEAST_OPSET and not has_old_scan:
        version_converter.convert_version(model, LEAST_OPSET, fallback=True)
    opset = onnx.helper.make_opsetid("", model.opset_imports.get("", LEAST_OPSET))
    needed = onnx.helper.find_min_ir_version_for([opset], ignore_unknown=True)
    model.ir_version = max(model.ir_version, needed, 4)  # before 4, every weight is an input
    ir_passes.InlinePass()(model)
    rewrite = rewriter.RewritePass(_rules())
    for _ in range(_ROUNDS):
        is_settled = False
        # It folds node by node, so a node that it trips over leaves a valid graph.
        with suppress(RuntimeError):
            is_settled = not optimizer.fold_constants(model, onnx_shape_inference=True).modified
        is_settled &= not rewrite(model).modified
        is_settled &= not ir_passes.RemoveUnusedNodesPass()(model).modified
        if is_settled:
            break
    name_layers(model)
    ir.passes.Sequential(
        ir_passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        ir_passes.LiftSubgraphInitializersToMainGraphPass(),
        ir_passes.DeduplicateInitializersPass(),
        ir_passes.CommonSubexpressionEliminationPass(),
        ir_passes.RemoveUnusedNodesPass(),
        ir_passes.RemoveUnusedFunctionsPass(),  # type: ignore[no-untyped-call]
        ir_passes.RemoveUnusedOpsetsPass(),
        ir_passes.OutputFixPass(),
        ir_passes.NameFixPass(),
    )(model)


def _rules() -> list[rewriter.RewriteRule]:
    """Not onnxscript's default set: that takes 1e-12 for 0, and so removes a layer's epsilon."""
    return [
        *_neutral_element("Add", 0).commute(),
        *_neutral_element("Mul", 1).commute(),
        _neutral_element("Sub", 0),
        _neutral_element("Div", 1),
        rules.dropout_inference_rule,
        rules.no_op_cast_rule,
        rules.no_op_expand_rule,
        rules.no_op_transpose_rule,
        rules.transpose_transpose_rule,
        rules.cast_constant_of_shape_rule,
        rules.collapse_slice_rule,
        rules.successive_relu_rule,
        rules.normalize_pad_format_conv_rule,
        rules.fuse_pad_into_conv_rule,
        rules.fuse_batchnorm_into_conv_rule,
        rules.fuse_batchnorm_into_conv_transpose_rule,
        rules.fuse_batchnorm_into_gemm_rule,
        *rules.fuse_hardswish_rules().rules,
        *(_PlainSoftmax.rule(name) for name in ("Softmax", "LogSoftmax")),  # type: ignore[no-untyped-call]
    ]


def _neutral_element(op_type: str, value: int) -> rewriter.RewriteRule:
    exactly = rewriter.pattern.Constant(value, rel_tol=0, abs_tol=0)
    return rewriter.RewriteRule(
        lambda op, x: getattr(op, op_type)(x, exactly), lambda op, x: op.Identity(x)
    )


class _PlainSoftmax(rewriter.pattern.RewriteRuleClassBase):
    """Reshape(Softmax(Flatten(x, last axis)), Shape(x)) = Softmax(x, last axis).

    The opset upgrade writes the long form wherever it does not know the rank, and engines then
    no longer recognise an attention block.
    """

    def __init__(self, op_type: str) -> None:
        super().__init__(f"Plain{op_type}")
        self._op_type = op_type

    def pattern(self, op: Any, x: Any) -> Any:
        flat = op.Flatten(x, _outputs=["flat"])
        soft = getattr(op, self._op_type)(flat, _outputs=["soft"])
        return op.Reshape(soft, op.Shape(x, _outputs=["shape"]))

    def check(self, context: Any, x: Any, flat: Any, soft: Any, shape: Any) -> Any:
        result = rewriter.MatchResult()
        last_axes = (-1,) if x.shape is None else (-1, len(x.shape) - 1)
        if flat.producer().attributes.get_int("axis", 1) not in last_axes:
            return result.fail("it normalises over several axes")
        if soft.producer().attributes.get_int("axis", -1) not in (-1, 1):
            return result.fail("it normalises over the rows")
        if shape.producer().attributes.keys() & {"start", "end"}:
            result.fail("the shape is cut")
        return result

    def rewrite(self, op: Any, x: Any, **matched: Any) -> Any:
        return getattr(op, self._op_type)(x, axis=-1)
