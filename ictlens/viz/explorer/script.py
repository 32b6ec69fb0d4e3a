"""The Python that makes the view again. Each step brings its own lines, and this puts the rest around them."""

import ast
import json
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from ictlens.data.samples import sample_photos
from ictlens.methods.method import Method
from ictlens.viz.explorer.parts import Made, Reading
from ictlens.viz.explorer.subject import Subject
from ictlens.viz.explorer.uploads import Upload


def quoted(text: str | os.PathLike[str]) -> str:
    """A text as a Python literal."""
    return json.dumps(os.fspath(text), ensure_ascii=False)


def call(function: str, **options: object) -> str:
    """A call about the prompt and the photo. The options are Python already."""
    return f"{function}(model, prompt, image=photo{''.join(f', {name}={each}' for name, each in options.items())})"


def with_fit(subject: Subject, **options: object) -> dict[str, object]:
    """These options, and those that say which fit a method uses."""
    return options | ({"steering": "fit"} if subject.fit else {}) | ({"transfer": True} if subject.transfer else {})


def method_code(subject: Subject, now: Reading) -> str:
    """The lines that set `method`."""
    if dials := subject.dials(now):
        return dials.code()
    if isinstance(given := subject.origins[now.method], str):
        return f"method = {quoted(given)}"
    if name := _variable(given):
        return f"method = {name if isinstance(given, Method) else f'Method({quoted(now.method)}, {name})'}"
    return f"method = {_held(subject, f'methods[{quoted(now.method)}]')}"


def script(subject: Subject, names: Sequence[str], now: Reading) -> Made:
    """The whole script, with the lines of the parts that have these names."""
    body = [code for name in names if (code := now.part(name).made.code)]
    setup = _model(subject) + _fit(subject)
    if subject.live:
        setup += [f"photo = {_photo(subject, now.photo)}", f"prompt = {quoted(now.prompt)}"]
        setup += [f"box = {now.box}  # x0, y0, x1, y1"] if now.box else []
    elif dials := subject.dials(now):
        body.insert(0, dials.code())
    text = "\n\n".join(filter(None, ["\n".join(setup), *body]))
    used = {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}
    text = f"from ictlens import {', '.join(sorted(used & {*import_module('ictlens').__all__}))}\n\n{text}\n"
    return Made(text, result=text)


def _model(subject: Subject) -> list[str]:
    if (live := subject.live) is None:
        return []
    cfg, switches = live.model.cfg, "".join(f", {key}={value}" for key, value in live.switches.items())
    if (name := _variable(live.given)) is None:
        dtype, hf_model = str(cfg.dtype).removeprefix("torch."), live.model.hf_model
        bits = next((bits for bits in ("4bit", "8bit") if getattr(hf_model, f"is_loaded_in_{bits}", False)), None)
        switches += f', quantize="{bits}"' * bool(bits)
        return [f'model = HookedLVLM.from_pretrained({quoted(cfg.model_name)}, dtype="{dtype}"{switches})']
    if live.rewrapped:
        return [f"model = HookedLVLM({name}.hf_model, {name}.processor{switches})  # prepares photos as they were here"]
    return [f"model = {name}"] * (name != "model")


def _fit(subject: Subject) -> list[str]:
    if subject.fit is None:
        return []
    if file := subject.fit_file:
        shipped = not Path(file).is_file()
        return [f"fit = ICT.load({quoted(file if shipped else Path(file).absolute())})"]
    name = _variable(subject.fit) or _held(subject, "fit")
    return [f"fit = {name}"] * (name != "fit")


def _photo(subject: Subject, name: str) -> str:
    photo = subject.photos[name]
    if isinstance(photo, Upload):
        explorer = _explorer(subject)
        return (
            f"{explorer}.image({quoted(name)})" if explorer else f"{quoted(photo.name)}  # give the file's whole path"
        )
    if not isinstance(photo, str | os.PathLike):
        return _variable(photo) or _held(subject, f"image({quoted(name)})")
    samples = {each.image: key for key, each in sample_photos().items()}
    key = samples.get(Path(photo))
    return f"sample_photos()[{quoted(key)}].image" if key else quoted(Path(photo).absolute())


def _variables() -> list[tuple[str, Any]]:
    """Those of the user's notebook or script, but for the shell's records of outputs."""
    return [(name, each) for name, each in list(vars(sys.modules["__main__"]).items()) if not name.startswith("_")]


def _variable(value: Any) -> str | None:
    return next((name for name, each in _variables() if each is value), None)


def _explorer(subject: Subject) -> str | None:
    return subject.explorer and _variable(subject.explorer)


def _held(subject: Subject, attribute: str) -> str:
    """For an object that only the explorer holds."""
    name = _explorer(subject)
    return f"{name}.{attribute}" if name else f"explorer.{attribute}  # with explorer = explore(...)"
