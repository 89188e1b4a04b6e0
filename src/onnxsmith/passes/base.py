"""What every pass provides. It is an onnx-ir pass, whose parameters are a dataclass's fields."""

import tempfile
from abc import abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from onnxsmith.data.samples import Samples
from onnxsmith.errors import OnnxsmithError
from onnxsmith.model.graph_files import GRAPH_NAME, save_model
from onnxsmith.passes.editing import Editor
from onnxsmith.passes.naming import KeptFloat

NO_LAYER = "the quantizer found no layer to quantize"
_NO_SAMPLES, _NONE_KEPT = Samples("", (), "none"), KeptFloat()


class RefusedError(OnnxsmithError):
    """The pass cannot do its job on this graph. The message is the reason."""


@dataclass(frozen=True)
class Context:
    """What a search gives to each of its passes."""

    calibration: Samples = _NO_SAMPLES
    kept: KeptFloat = _NONE_KEPT
    plan: Path | None = None  # an earlier calibration, for a pass that `follows_plan`


@dataclass(frozen=True)
class Pass(ir.passes.PassBase):
    context: Context = field(default_factory=Context, kw_only=True)

    family = ""  # the kernels that its graph needs, as a `Device` lists them
    quantizes = False  # it is a recipe's last pass, and gives it its precision
    couples_rows = False  # a row's answer comes to depend on the others in its batch
    is_calibrated = False  # its graph clips what lies beyond the calibration set's ranges
    follows_plan = False  # it writes any mix of INT8 and float from one calibration
    is_symmetric = False  # its plan has no zero points
    keeps_plan = False  # the layers and their ranges stay, so an earlier plan still holds

    @property
    def in_place(self) -> bool:
        return True

    @property
    def changes_input(self) -> bool:
        return True


class EditorPass(Pass):
    """One that needs the tensors' shapes on a real sample, or the editor's conveniences."""

    @abstractmethod
    def edit(self, editor: Editor) -> None: ...

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        self.edit(editor := Editor(model, self.context.calibration))
        return editor.finish()


class FilePass(Pass):
    """Another library's, which works from one file to another."""

    @abstractmethod
    def write(self, source: Path, target: Path) -> None:
        """Each file is alone in its folder."""

    @property
    def in_place(self) -> bool:
        return False

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        with tempfile.TemporaryDirectory() as before, tempfile.TemporaryDirectory() as after:
            save_model(model, source := Path(before, GRAPH_NAME))
            self.write(source, target := Path(after, GRAPH_NAME))
            return ir.passes.PassResult(ir.external_data.load_to_model(ir.load(target)), True)
