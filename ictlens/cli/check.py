"""`ictlens check`."""

import sys
from functools import partial

from typer import Exit

from ictlens.cli.options import Device, Dtype, MaxPixels, Model, Pad, Quantize, Tiling, load_model
lazy from ictlens.workflows.checking.checkup import check_model


def check(
    model: Model,
    tiling: Tiling = None,
    pad: Pad = None,
    max_pixels: MaxPixels = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    device: Device = None,
) -> None:
    """Test a checkpoint on this machine, and say what fits in memory and how long the paper's run will take."""
    hooked = load_model(model, dtype, device, tiling, pad, max_pixels, quantize)
    print(hooked, flush=True)
    checkup = check_model(hooked, on_outcome=partial(print, flush=True))
    print(f"\n{checkup.outlook}")
    if checkup.failures:
        first = checkup.failures[0]
        print(f"ictlens: {model} failed the check of {first.name}: {first.detail}", file=sys.stderr)
        raise Exit(1)
