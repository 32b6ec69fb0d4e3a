"""Compare two fits on the same photos, one with annotated boxes and one with a detector's.

python benchmarks/detector_agreement.py ANNOTATED.safetensors DETECTED.safetensors
"""

import sys

import torch

from ictlens import ICT

annotated, detected = map(ICT.load, sys.argv[1:])
if annotated.origin.fit_images != detected.origin.fit_images:
    raise SystemExit("the two fits used different photos")
cosine = torch.cosine_similarity(annotated.object.shift, detected.object.shift, dim=-1)
whole = torch.cosine_similarity(annotated.object.shift.flatten(), detected.object.shift.flatten(), dim=0)
other_level = torch.cosine_similarity(annotated.object.shift, annotated.image.shift, dim=-1)
top = annotated.object.top_heads(32)
found, sought = detected.object.n_pairs, detected.image.n_pairs
print(f"objects found: {found} of {sought} ({found / sought:.1%})")
print(f"cosine of the object shifts: {whole:.3f} over all heads at once")
print(f"  per head: median {cosine.median():.3f}, lowest {cosine.min():.3f}")
print(f"  mean over the 32 best heads: {torch.stack([cosine[head] for head in top]).mean():.3f}")
print(f"  for scale, object against image level: median {other_level.median():.3f}")
print(f"best 32 heads in common: {len(set(top) & set(detected.object.top_heads(32)))}")
