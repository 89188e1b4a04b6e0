"""What every pass provides. It is an onnx-ir pass, whose parameters are a dataclass's fields."""

from abc import abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from onnxsmith.data.samples import NO_SAMPLES, Samples
from onnxsmith.errors import OnnxsmithError
from onnxsmith.passes.editing import Editor
from onnxsmith.passes.naming import KeptFloat
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.outputs import AnyOutputs

NO_LAYER = "the quantizer found no layer to quantize"
_NONE_KEPT, _ANY_TASK = KeptFloat(), AnyOutputs()


class RefusedError(OnnxsmithError):
    """The pass cannot do its job on this graph. The message is the reason."""


@dataclass(frozen=True)
class Context:
    """What a search gives to each of its passes."""

    calibration: Samples = NO_SAMPLES
    kept: KeptFloat = _NONE_KEPT
    plan: Path | None = None  # an earlier calibration, for a pass that `follows_plan`
    task: Task = _ANY_TASK  # by which a loss is measured
    fitting: Samples = NO_SAMPLES  # more than calibrate, and others, for a pass that fits weights
    widens: bool = False  # the source is stored in FP16, and the clean-up takes it back to float32


@dataclass(frozen=True)
class Pass(ir.passes.InPlacePass):
    context: Context = field(default_factory=Context, kw_only=True)

    family = ""  # the kernels that its graph needs, as a `Device` lists them
    quantizes = False  # it is a recipe's last pass, and gives it its precision
    couples_rows = False  # a row's answer comes to depend on the others in its batch
    is_calibrated = False  # its graph clips what lies beyond the calibration set's ranges
    changes_structure = False  # it takes work away, and so answers differently even in float
    is_fitted = False  # to the fitting samples, on which it may then not be checked
    follows_plan = False  # it writes any mix of INT8 and float from one calibration
    is_symmetric = False  # its plan has no zero points
    keeps_plan = False  # the layers and their ranges stay, so an earlier plan still holds


class EditorPass(Pass):
    """One that needs the tensors' shapes on a real sample, or the editor's conveniences."""

    keeps_shapes = False  # every tensor keeps its shape, so those that the file declares stay

    @abstractmethod
    def edit(self, editor: Editor) -> None: ...

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        self.edit(editor := Editor(model, self.context.calibration))
        return editor.finish(self.keeps_shapes)
