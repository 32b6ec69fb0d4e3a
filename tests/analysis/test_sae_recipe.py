"""The manual's SAE recipe, run as it is written, against plain torch hooks on the bare model."""

import re
from pathlib import Path

import oracle
import pytest
import torch

from ictlens import collect, viz

PAGE = Path(__file__).parents[2] / "docs" / "probes.md"
NAME = "blocks.1.hook_resid_post"


@pytest.fixture(scope="module")
def recipe(model, photos):
    """The names that the recipe leaves behind."""
    rows = [("Describe the image.", photo.image) for photo in photos[:8]]
    names = {"model": model, "photos": photos, "rows": rows, "viz": viz, "torch": torch}
    names["tokens"] = collect(model, rows, NAME, at="image", progress=False)
    section = PAGE.read_text(encoding="utf-8").partition("## Sparse autoencoders")[2]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for block in re.findall(r"^```python\n(.*?)^```", section, re.DOTALL | re.MULTILINE):
            exec(block.replace("blocks.15.", "blocks.1."), names)
    return names


def test_training_lowers_the_loss_on_the_unscaled_rows(recipe):
    sae, rows = recipe["sae"], recipe["tokens"][NAME]
    before, after = ((each(rows) - rows).square().mean() for each in (type(sae)(sae.cfg), sae))
    assert after < before / 5 and after < rows.var(0).mean() / 5


@pytest.mark.parametrize("edit", ["splice", "ablate", "steer"])
def test_each_edit_equals_a_torch_hook_on_the_bare_model(recipe, model, photos, edit, no_grad):
    sae, feature, image = recipe["sae"], recipe["feature"], photos[0].image
    inputs, direction = oracle.inputs_for(model, "What is it", image), sae.W_dec[feature] / sae.W_dec[feature].norm()
    is_image = inputs["input_ids"] == model.hf_model.config.image_token_id

    def plain(_, __, x):
        changed = {
            "splice": sae.decode(sae.encode(x)),
            "ablate": x - sae.encode(x)[..., feature, None] * direction,
            "steer": x + 50 * direction,
        }
        return changed[edit].where(is_image[..., None], x)

    with model.hf_model.get_decoder().layers[1].register_forward_hook(plain):
        expected = model.hf_model(**inputs).logits
    oracle.close(model.run_with_hooks("What is it", image=image, fwd_hooks=recipe[edit]), expected)
    assert (expected - model.hf_model(**inputs).logits).abs().max() > 1e-3
