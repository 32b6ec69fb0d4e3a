"""Compare attribution patching with true patching, on each sample photo's first object.

python benchmarks/causal_check.py
"""

import torch
from common import SMOLVLM

from ictlens import ICT, HookedLVLM, causal_effects, sample_photos
from ictlens.tasks.presence import question_about

model, ict = HookedLVLM.from_pretrained(SMOLVLM, tiling=False), ICT.load("smolvlm-256m")
found = {"patching": [], "steering": []}
for photo in sample_photos().values():
    name, boxes = next(iter(photo.objects.items()))
    for kind, options in {"patching": {"boxes": boxes}, "steering": {"shift": ict.object.shift}}.items():
        both = [
            causal_effects(model, question_about(name), image=photo.image, exact=e, **options) for e in (False, True)
        ]
        found[kind].append(torch.stack([each.effect.flatten() for each in both]))
for kind, effects in found.items():
    r = torch.stack([torch.corrcoef(each)[0, 1] for each in effects])
    top = torch.stack(effects)[:, 1].mean(0).abs().topk(8).indices.tolist()
    shared = {divmod(index, model.cfg.n_heads) for index in top} & set(ict.object.top_heads(8))
    print(f"{kind}: correlation {r.median():.3f} (lowest {r.min():.3f}); {len(shared)} of the top 8 are top probes too")
