"""Published models as `transformers` and `timm` run them, beside flux's."""

import importlib.util
import os
import sys
from unittest.mock import MagicMock

import numpy as np
import pytest
from numpy.testing import assert_allclose

import flux
from support import optional

_VISION = "datasets models.feature_extraction ops.misc transforms.functional transforms"


def import_timm():
    """It imports torchvision, for data alone, whose wheels do not load beside a CPU-only torch."""
    optional("torch")
    if "timm" in sys.modules or importlib.util.find_spec("torchvision"):
        return optional("timm")
    optional("torch._dynamo")  # which must not see the stand-in
    names = ["torchvision", *(f"torchvision.{name}" for name in _VISION.split())]
    sys.modules.update({name: MagicMock() for name in names})
    try:
        return optional("timm")
    finally:
        for name in names:
            del sys.modules[name]


def hub_folder(name):
    """Only CI downloads. A user's run takes what is cached."""
    hub, is_ci = optional("huggingface_hub"), os.environ.get("CI")
    files = ["config.json", "model.safetensors", "tokenizer*.json"]
    try:
        return hub.snapshot_download(name, allow_patterns=files, local_files_only=not is_ci)
    except FileNotFoundError:
        if is_ci:
            raise
        pytest.skip(f"needs {name} in the hub's cache")


def output_of(peer, **inputs):
    torch = optional("torch")
    with torch.no_grad():
        found = peer.eval()(**{name: torch.tensor(np.array(x)) for name, x in inputs.items()})
    if "start_logits" in found:
        return np.stack([found.start_logits, found.end_logits], axis=-1)
    return found[0].numpy()


def assert_close(found, wanted, atol):
    assert wanted.std() > 20 * atol
    assert_allclose(found, wanted, rtol=0, atol=atol, strict=True)
    return float(np.abs(found - wanted).max())


def assert_same_on_text(run, peer, tokens, atol):
    """Compare a whole batch, and one that is padded on the right and on the left."""
    errors = [assert_close(run(tokens), output_of(peer, input_ids=tokens), atol)]
    lengths = np.linspace(tokens.shape[1], 3, len(tokens)).astype(int)
    mask = (np.arange(tokens.shape[1]) < lengths[:, None]).astype(np.int64)
    tokens = np.where(mask, tokens, peer.config.pad_token_id or 0)
    wanted = output_of(peer, input_ids=tokens, attention_mask=mask)

    def real(y, mask):
        return y[mask == 1] if y.ndim == 3 else y

    def moved(x):
        return np.stack([np.roll(row, -n) for row, n in zip(x, lengths, strict=True)])

    for ids, shown in (tokens, mask), (moved(tokens), moved(mask)):
        errors.append(assert_close(real(run(ids, shown), shown), real(wanted, mask), atol))
    return max(errors)


def assert_same_greedy_tokens(model, peer, prompts, count, **options):
    torch, longest = optional("torch"), max(map(len, prompts))
    padded = torch.tensor([[0] * (longest - len(p)) + p for p in prompts])
    mask = torch.tensor([[0] * (longest - len(p)) + [1] * len(p) for p in prompts])
    peer.generation_config.eos_token_id = None
    wanted = peer.eval().generate(
        padded, attention_mask=mask, max_new_tokens=count, do_sample=False, pad_token_id=0
    )
    wanted = wanted[:, longest:].tolist()
    assert len(wanted[0]) == count and len(set(wanted[0])) > 3
    assert flux.models.generate(model, prompts, count, **options) == wanted
