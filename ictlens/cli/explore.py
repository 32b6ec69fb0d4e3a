"""`ictlens explore`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ictlens.cli.options import (
    FITTED_ON,
    Device,
    Dtype,
    MaxPixels,
    Pad,
    Quantize,
    Tiling,
    Transfer,
    load_fit,
    load_model,
)
lazy from ictlens.methods.choosing import resolve
lazy from ictlens.viz.explorer.server import Server
lazy from ictlens.viz.explorer.session import Session
lazy from ictlens.viz.explorer.subject import Subject, named_photos

_FIRST_FIT = Path("smolvlm-256m")


def explore(
    photo: Annotated[Path | None, Argument(help="A photo, or a folder of them. Default: the sample photos.")] = None,
    steering: Annotated[
        Path | None, Option(help=f"A file that `ictlens fit` wrote, or a shipped name. With no --model: {_FIRST_FIT}.")
    ] = None,
    model: Annotated[str | None, Option(help=f"A hub id or a folder. {FITTED_ON}")] = None,
    method: Annotated[
        list[str] | None, Option(help="Any that eval takes, to add to the list. May be repeated.")
    ] = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The longest reply.")] = 128,
    port: Annotated[int, Option(min=0, max=65535, help="The port on 127.0.0.1. Default: any that is free.")] = 0,
    browser: Annotated[bool, Option(help="--no-browser only prints the address.")] = True,
    transfer: Transfer = False,
    tiling: Tiling = None,
    pad: Pad = None,
    max_pixels: MaxPixels = None,
    quantize: Quantize = None,
    dtype: Dtype = None,
    device: Device = None,
) -> None:
    """Open the explorer in a browser: ask about a photo, steer by hand, and see which heads look where."""
    steering, photos = steering or (None if model else _FIRST_FIT), named_photos(photo)
    fit = load_fit(steering, tiling, pad, transfer, max_pixels) if steering else None
    resolve(method, fit, seed=0)  # a wrong name is reported before the model loads
    server, name = Server(port), model or (fit.model.name if fit else "")
    print(f"Loading {name}, which is downloaded on first use.", flush=True)
    hooked = load_model(name, dtype, device, tiling, pad, max_pixels, quantize)
    subject = Subject(steering, hooked, photos, method or (), transfer=transfer)
    session = Session(subject, {"max_new_tokens": max_new_tokens})
    print(
        f"The explorer is at {server.url}\nThat address is its key, so keep it to yourself. Ctrl-C ends it.", flush=True
    )
    server.run(session, browser=browser)
