"""Export a Hugging Face image classifier to a folder that `optimize` takes. Needs torch."""

import argparse
import os
import shutil
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForImageClassification


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixel_values):
        return self.model(pixel_values=pixel_values).logits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in ("config.json", "preprocessor_config.json"):
        shutil.copyfile(hf_hub_download(arguments.repository, name), arguments.folder / name)
    torch.onnx.export(
        Logits(AutoModelForImageClassification.from_pretrained(arguments.repository)).eval(),
        (torch.zeros(2, 3, 224, 224),),
        arguments.folder / "model.onnx",
        input_names=["pixel_values"],
        output_names=["logits"],
        dynamic_shapes=({0: torch.export.Dim("batch")},),
        external_data=False,
    )


if __name__ == "__main__":
    main()
