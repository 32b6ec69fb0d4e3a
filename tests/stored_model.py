"""The model that tests/stored/unfinished and tests/stored/format-3 were written with."""

import numpy as np
import tiny
import torch


@torch.no_grad()
def stored_model():
    """A small LLaVA whose weights come from integers, and so are the same bits on every machine."""
    model, rng = tiny.build("llava"), np.random.default_rng(0)
    for _, weight in sorted(model.hf_model.named_parameters()):
        weight.copy_(torch.from_numpy(rng.integers(-64, 65, tuple(weight.shape)) / 256 + (weight.ndim == 1)))
    model.hf_model.get_output_embeddings().weight[model.tokenizer.all_special_ids] = 0
    return model
