"""The pass `pruned`."""

from dataclasses import dataclass

from onnxsmith.passes.base import EditorPass
from onnxsmith.passes.editing import Editor, no_match
from onnxsmith.passes.pruning.cutting import cut_units
from onnxsmith.passes.pruning.plans import make_plan, parts_to_keep, read_plan
from onnxsmith.passes.pruning.units import find_units


@dataclass(frozen=True)
class Prune(EditorPass):
    percent: int  # of the layers' time

    changes_structure = is_fitted = True

    def edit(self, editor: Editor) -> None:
        path = self.context.plan
        plan = read_plan(path) if path else make_plan(editor.model.clone(), self.context)
        if not (kept := parts_to_keep(plan, self.percent / 100)):
            no_match(editor.graph, "too little of its work lies in channels that can be removed")
            return
        units = (unit for unit in find_units(editor) if unit.name in kept)
        cut_units(editor, {unit: (plan[unit.name].ranking, kept[unit.name]) for unit in units})
