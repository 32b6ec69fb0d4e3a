"""A cache can be saved, and comes back without its model."""

import io
import pickle

import pytest
import tiny
import torch
from conftest import picture

from ictlens import InputError, mean_shift

PROMPT = "Is there a cat?"


def through_torch(cache):
    torch.save(cache, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "restore", [through_torch, lambda cache: pickle.loads(pickle.dumps(cache))], ids=["torch", "pickle"]
)
def test_a_saved_cache_keeps_its_tensors_masks_and_provenance(restore):
    model = tiny.build("llava")
    caches = [model.run_with_cache(PROMPT, image=picture(0))[1]]
    caches.append(model.generate_with_cache(PROMPT, image=picture(1), max_new_tokens=2)[1])
    loaded = [restore(restore(cache)) for cache in caches]
    for found, cache in zip(loaded, caches, strict=True):
        torch.testing.assert_close((found.cache_dict, found.masks), (cache.cache_dict, cache.masks), atol=0, rtol=0)
        assert torch.equal(found["z", -1], cache["z", 2]) and torch.equal(found.input_ids, cache.input_ids)
    shift = mean_shift(*loaded)
    assert torch.equal(shift.vectors, mean_shift(*caches).vectors)
    with pytest.raises(InputError, match="another model"):
        tiny.build("llava", seed=1).run_with_hooks(PROMPT, fwd_hooks=shift.hooks())
    with pytest.raises(AttributeError, match=r"set cache\.model"):
        loaded[0].compute_head_results()
