"""Published methods at the settings that suit SmolVLM, for `--method benchmarks/tuned.py:NAME`."""

from dataclasses import replace

from ictlens.methods.registry import find

# What benchmarks/rivals.py chose on the fit's own photos.
pai = find("pai")({"alpha": 0.1, "gamma": 1.1})
vista = find("vista")({"strength": 0.01, "mix": 0})


def vicrop_half(steering):
    """ViCrop's smallest window is the model's input size, which is nearly all of a COCO photo. This halves it."""
    return replace(find("vicrop")({"size": 0.5}, steering=steering), name="vicrop-half")
