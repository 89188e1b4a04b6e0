"""Any other model: judged by how far its outputs lie from the source's."""

from onnxsmith.model.signature import Signature
from onnxsmith.tasks.base import Task
from onnxsmith.tasks.clues import Clues
from onnxsmith.tasks.scores import Score


class AnyOutputs(Task, frozen=True, tag="outputs"):
    keeps_raw_outputs = True

    @classmethod
    def recognises(cls, clues: Clues) -> bool:
        """Where the clues are weak, this is the safe guess: it lets no change go unseen."""
        return True

    def describe(self, signature: Signature) -> str:
        return f"outputs ({', '.join(repr(spec.name) for spec in signature.outputs)})"


def reader_for(task: Task, score: Score | None) -> Task:
    """The task by which answers are read for that score."""
    return AnyOutputs() if score and score.reads_raw_outputs else task
