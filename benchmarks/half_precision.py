"""Check on real weights that half precision gives no wrong number in silence.

python benchmarks/half_precision.py [PHOTO ...]     # names of sample photos; by default all

Caching the attention patterns must change no logit, and each causal effect above its noise floor must have the
sign that it has in float32.
"""

import sys

import torch
from common import SMOLVLM

from ictlens import HookedLVLM, causal_effects, sample_photos
from ictlens.tasks.presence import question_about

photos = [sample_photos()[name] for name in sys.argv[1:] or sample_photos()]
truth = {}
for dtype in ("float32", "bfloat16", "float16"):
    model = HookedLVLM.from_pretrained(SMOLVLM, tiling=False, dtype=dtype)
    for photo in photos:
        name, boxes = next(iter(photo.objects.items()))
        prompt = question_about(name)
        with torch.no_grad():
            cached, _ = model.run_with_cache(prompt, image=photo.image, names_filter=lambda name: "pattern" in name)
            print(f"{dtype}, {name}: logits equal: {torch.equal(cached, model(prompt, image=photo.image))}")
        for exact in (True, False):
            effects = causal_effects(model, prompt, image=photo.image, boxes=boxes, exact=exact)
            sign = truth.setdefault((photo.image, exact), effects.effect.sign())
            above, wrong = effects.beyond_rounding != 0, effects.effect.sign() != sign
            print(
                f"  {'exact' if exact else 'estimate'}: {above.sum()} of {above.numel()} effects are above the floor; "
                f"{wrong.sum()} have another sign than in float32, {(above & wrong).sum()} of them above it",
                flush=True,
            )
