"""A task with an input kind of its own: files of numbers, whose answer is the largest output."""

from pathlib import Path

import numpy as np

from onnxsmith.data.inputs import Preprocessing
from onnxsmith.tasks.base import Task


class Numbers(Preprocessing, frozen=True, tag="numbers"):
    input: str
    batch: int = 1

    noun, suffixes = "numbers", (".numbers",)

    @classmethod
    def for_model(cls, model, signature):
        return cls(signature.inputs[0].name)

    def feed(self, file):
        content = file.read_bytes() if isinstance(file, Path) else file.read()
        return {self.input: np.array([content.split()], np.float32)}


class Peak(Task, frozen=True, tag="peak"):
    own_input = Numbers

    def read(self, feed, outputs):
        return [outputs[0].max(axis=1, keepdims=True)]

    def answer(self, prediction, signature):
        return {"peak": prediction[0].item()}
