"""The vision hook points and `start_at_layer` on SmolVLM-256M's real weights: `pytest -m real`."""

import pytest
import torch
import tower_oracle
from oracle import close

from ictlens import HookedLVLM
from ictlens.data.samples import demo_photos

pytestmark = pytest.mark.real


@torch.no_grad()
def test_the_towers_points_an_edit_and_a_late_start_equal_the_bare_models(device):
    model = HookedLVLM.from_pretrained(
        "HuggingFaceTB/SmolVLM-256M-Instruct", device=device, dtype="float32", tiling=False
    )
    photo, edited = demo_photos()[1][2].image, "vision.blocks.5.attn.hook_z"
    inputs = model.prepare("Is there a cat?", image=photo)
    expected, seen = tower_oracle.run(model.hf_model, inputs, edited)
    names = [name for name in seen if "blocks" not in name or ".11." in name]
    with model.hooks([(edited, lambda z, hook: z / 2)]):
        logits, cache = model.run_with_cache(
            inputs, names_filter=[*names, "vision.blocks.11.attn.hook_pattern", "blocks.12.hook_resid_pre"]
        )
    assert torch.equal(logits, expected)
    assert all(torch.equal(cache[name].flatten(), seen[name][0].flatten()) for name in names)
    q, k = (seen[f"vision.blocks.11.attn.hook_{kind}"][0].view(1024, 12, 64) for kind in "qk")
    close(cache["vision.pattern", -1][0], (torch.einsum("qhd,khd->hqk", q, k) / 8).softmax(-1))
    assert model.patch_boxes(photo).shape == (1, 1024, 4)
    assert torch.equal(model(cache["resid_pre", 12], start_at_layer=12), expected)
