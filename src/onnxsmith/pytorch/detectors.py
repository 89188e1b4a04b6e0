"""A transformers detector together with its post-processing, under D-FINE's port names."""

from typing import Any

import numpy as np
import torch

from onnxsmith.model.signature import Array, Feed
from onnxsmith.pytorch.torch_model import Axes
from onnxsmith.tasks.detection.boxes import MAX_BOXES

DETECTOR_AXES: Axes = {"images": {0: "batch"}, "orig_target_sizes": {0: "batch"}}


def detector_example(pictures: Array) -> Feed:
    widths_and_heights = np.resize(np.array([[640, 480], [300, 500]], np.int64), (len(pictures), 2))
    return {"images": pictures, "orig_target_sizes": widths_and_heights}


def detect(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """The surest first, with corners in the pixels of the image."""
    outputs = model(pixel_values=inputs["images"], return_dict=True)
    logits = outputs.logits
    count = min(MAX_BOXES, logits.shape[1])
    if logits.shape[2] > model.config.num_labels:  # one more class, for "no object"
        best, classes = logits.softmax(-1)[..., :-1].max(-1)
        scores, queries = best.topk(count)
        labels = classes.gather(1, queries)
    else:
        scores, flat = logits.sigmoid().flatten(1).topk(count)
        queries = flat // logits.shape[2]
        labels = flat - queries * logits.shape[2]
    centres, sizes = outputs.pred_boxes.gather(1, queries[..., None].expand(-1, -1, 4)).split(2, -1)
    corners = torch.cat([centres - sizes / 2, centres + sizes / 2], -1)
    pixels = inputs["orig_target_sizes"].repeat(1, 2)[:, None].to(corners.dtype)
    return {"labels": labels, "boxes": corners * pixels, "scores": scores}
