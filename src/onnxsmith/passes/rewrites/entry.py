"""The rewrites as passes, from one file to another. One that changes nothing writes nothing."""

import shutil
from collections.abc import Callable
from pathlib import Path

from onnxsmith.data.samples import Samples
from onnxsmith.passes.editing import Editor
from onnxsmith.passes.naming import KeptFloat
from onnxsmith.passes.rewrites.affine import fold_affine_steps
from onnxsmith.passes.rewrites.attention import fuse_attention, restore_attention
from onnxsmith.passes.rewrites.branches import merge_siblings, merge_summed_branches
from onnxsmith.passes.rewrites.copies import remove_concatenations, remove_transposes
from onnxsmith.passes.rewrites.formulas import restore_gelus, restore_layer_norms
from onnxsmith.passes.rewrites.grid_sampling import sample_by_gathers
from onnxsmith.passes.rewrites.needed_rows import compute_needed_rows
from onnxsmith.passes.rewrites.token_merging import merge_tokens

Rewrite = Callable[[Editor], None]

# These only take work away. Each group needs the shapes of the graph that the last one left.
_SAVINGS: tuple[tuple[Rewrite, ...], ...] = (
    (restore_attention, restore_layer_norms, restore_gelus),
    (compute_needed_rows,),
    (remove_transposes,),
    (fold_affine_steps, merge_summed_branches),
)
# These trade one cost for another, so only the stopwatch can tell.
_TRADES: dict[str, Rewrite] = {
    "gathers": sample_by_gathers,
    "fused": fuse_attention,
    "siblings": merge_siblings,
    "unjoined": remove_concatenations,
}


def save_work(source: Path, target: Path, calibration: Samples, kept: KeptFloat) -> None:
    between, editor, last = target.parent / "between", Editor(source, calibration), None
    for number, group in enumerate(_SAVINGS):
        for rewrite in group:
            if not (kept.patterns and rewrite is merge_summed_branches):  # a pin could vanish
                rewrite(editor)
        if editor.is_changed:
            (last := between / str(number) / target.name).parent.mkdir(parents=True)
            editor.save(last)
            editor = Editor(last, calibration)
    if last:
        for path in last.parent.iterdir():
            shutil.move(path, target.parent)
        shutil.rmtree(between)


def trade(source: Path, target: Path, calibration: Samples, name: str) -> None:
    _TRADES[name](editor := Editor(source, calibration))
    if editor.is_changed:
        editor.save(target)


def merge(source: Path, target: Path, calibration: Samples, percent: int) -> None:
    merge_tokens(editor := Editor(source, calibration), percent)
    if editor.is_changed:
        editor.save(target)
