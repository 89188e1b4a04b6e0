"""The rewrites as passes."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from onnxsmith.passes.base import EditorPass, Pass
from onnxsmith.passes.editing import Editor
from onnxsmith.passes.rewrites.affine import fold_affine_steps
from onnxsmith.passes.rewrites.attention import fuse_attention, restore_attention
from onnxsmith.passes.rewrites.branches import merge_summed_branches
from onnxsmith.passes.rewrites.copies import remove_transposes
from onnxsmith.passes.rewrites.decoders import drop_layers, keep_queries
from onnxsmith.passes.rewrites.deformable import sample_each_point
from onnxsmith.passes.rewrites.formulas import restore_formulas
from onnxsmith.passes.rewrites.needed_rows import compute_needed_rows
from onnxsmith.passes.rewrites.resizing import shrink_image
from onnxsmith.passes.rewrites.token_merging import merge_tokens


@dataclass(frozen=True)
class Rewrite(EditorPass):
    function: Callable[[Editor], None]

    def edit(self, editor: Editor) -> None:
        self.function(editor)


class SaveWork(Pass):
    """The rewrites that only take work away."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        is_pinned = bool(self.context.kept.patterns)  # a pinned layer could vanish in a merge
        groups = (
            (restore_attention, restore_formulas),
            (compute_needed_rows,),
            (remove_transposes,),
            (fold_affine_steps,) if is_pinned else (fold_affine_steps, merge_summed_branches),
        )
        editor = first = Editor(model, self.context.calibration)
        for group in groups:  # each works with the shapes that the graph had before it
            editor = editor.renewed()
            for rewrite in group:
                rewrite(editor)
        return ir.passes.PassResult(model, editor.finish().modified or first.is_changed)


class SampleEachPoint(EditorPass):
    keeps_plan = True

    def edit(self, editor: Editor) -> None:
        sample_each_point(editor)


class FuseAttention(EditorPass):
    family, keeps_plan = "fused", True

    def edit(self, editor: Editor) -> None:
        fuse_attention(editor)


@dataclass(frozen=True)
class MergeTokens(EditorPass):
    percent: int

    keeps_plan = changes_structure = True

    def edit(self, editor: Editor) -> None:
        merge_tokens(editor, self.percent)


@dataclass(frozen=True)
class ShrinkImage(EditorPass):
    percent: int

    keeps_plan = changes_structure = True

    def edit(self, editor: Editor) -> None:
        shrink_image(editor, self.percent)


@dataclass(frozen=True)
class KeepQueries(EditorPass):
    percent: int

    keeps_plan = changes_structure = True

    def edit(self, editor: Editor) -> None:
        keep_queries(editor, self.percent, self.context.calibration)


@dataclass(frozen=True)
class DropLayers(EditorPass):
    count: int

    keeps_plan = changes_structure = True

    def edit(self, editor: Editor) -> None:
        drop_layers(editor, self.count, self.context.calibration)
