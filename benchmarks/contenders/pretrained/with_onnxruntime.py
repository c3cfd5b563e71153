"""ONNX Runtime, with all its optimisations, on PyTorch's export of the ``transformers`` model."""

import io
from typing import Any

import numpy as np
import onnxruntime
import published
import torch
from machine import thread_count
from problems import Batch
from transformers import AutoModel, AutoModelForImageClassification

from contenders import Entry, Job


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(*inputs)[0]


def session(model: torch.nn.Module, varying: dict[int, str], **example: np.ndarray) -> Any:
    torch.onnx.export(
        FirstOutput(model).eval(),
        tuple(map(torch.from_numpy, example.values())),
        file := io.BytesIO(),
        input_names=list(example),
        dynamic_axes=dict.fromkeys(example, varying),
        dynamo=False,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()  # by default it counts the whole machine's
    return onnxruntime.InferenceSession(file.getvalue(), options)


def encoding(problem: published.Encoding, batches: list[Batch], entry: Entry) -> Job:
    tokens, mask = batches[0][:2]
    mask = mask.copy()
    mask[0, -1] = 0  # or the export might leave the mask out
    model = AutoModel.from_pretrained(problem.name, attn_implementation="eager")
    run = session(model, {0: "sentences", 1: "length"}, tokens=tokens, mask=mask).run

    def step(*batch: np.ndarray) -> list[np.ndarray]:
        calls = published.calls_in(batch)
        return [run(None, {"tokens": tokens, "mask": mask})[0][:, 0] for tokens, mask in calls]

    return Job(step, batches, list)


def classifying(problem: published.Classifying, batches: list[Batch], entry: Entry) -> Job:
    batches = [(np.moveaxis(image, -1, 1).copy(),) for (image,) in batches]
    model = AutoModelForImageClassification.from_pretrained(problem.name)
    run = session(model, {}, image=batches[0][0]).run
    return Job(lambda image: run(None, {"image": image})[0], batches)
