"""`collect`: any activations, over any number of photos."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import batched, groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch
from torch import Tensor

from ictlens.analysis.collected import SOURCE, Collected
from ictlens.analysis.rows import Row, fingerprint, numbered, photo_digests
from ictlens.core.errors import InputError, check_choice
from ictlens.core.heads import VISION
from ictlens.core.lock import exclusive
from ictlens.core.photo_ids import ImageId
from ictlens.core.processes import from_main, is_main
from ictlens.core.provenance import Provenance
from ictlens.core.row_store import RowStore
from ictlens.core.runner import RESUME_REMEDY
from ictlens.data.photos import Photo, identify
from ictlens.engine.pools import Prepared, in_groups, run_pooled
from ictlens.engine.prefix import PrefixPath
from ictlens.engine.reading import Asked, read
from ictlens.engine.scene import Scene
from ictlens.models.budget import Need
from ictlens.models.hooked import HookedLVLM
from ictlens.models.inputs import PER_TOKEN
from ictlens.models.names import NamesFilter
from ictlens.models.vision.views import has_keys

type At = Literal["last", "image", "question", "reply"]
type _Unit = tuple[tuple[Row, ...], Asked | None]
"""Rows about one photo, and the same for the shared prefix if that can read them."""

_ROWS_PER_UNIT, _ROWS_PER_BATCH = 64, 8


def collect(
    model: HookedLVLM,
    rows: Iterable[Any],
    names: NamesFilter,
    *,
    at: At = "last",
    out: str | os.PathLike[str] | None = None,
    prompt: str = "yes-no",
    progress: bool = True,
) -> Collected:
    """The activations of many prompts, in their order. Prompts that follow each other share their photo's work.

    Args:
        model: The model, with no hooks on it.
        rows: Questions, as from `load_pope`; or prompts, `(prompt, image)` or `(prompt, image, reply)` tuples, or
            dicts with those keys.
        names: Hook points: a name, a list of names or a predicate.
        at: `last` gives a row for each prompt, at its last token, which comes before any reply. `image`, `question`
            and `reply` give a row for each such token. Under `vision.`, `last` gives the mean over the photo's patches,
            and `image` a row for each patch, in the order of `model.patch_boxes(photo).flatten(0, 1)`.
        out: A folder to write to, from which the tensors are then memory-mapped. The same call resumes from it.
        prompt: The name of the instruction that follows a yes/no `Question`, as in `evaluate`.
        progress: Show a progress bar.
    """
    check_choice("at", at, At)
    path, chosen = model.shared_prefix(), model.names_to_cache(names)
    given = numbered(rows, prompt)
    _check(model, given, chosen, at)
    ids = identify(Photo(row.image) for row in given if isinstance(row.image, Path))
    photos = photo_digests(given)
    prepare, work = partial(_prepare, path, chosen, at), partial(_read, path, chosen, at)
    size = _ROWS_PER_BATCH if at == "image" and chosen[0].startswith(VISION) else _ROWS_PER_UNIT
    by_photo = groupby(given, lambda row: photos[row.number])
    units = [unit for _, same in by_photo for unit in batched(same, size, strict=False)]
    opened = {Path(name) for row in given if (name := getattr(row.image, "filename", None))}
    now = replace(path.provenance, photos=frozenset([*ids.values(), *map(ImageId.of, filter(Path.is_file, opened))]))
    now = now if any(photos) else replace(now, preprocessing={})
    asked = fingerprint(given, photos, chosen, at)
    layout = {"photos": photos, "tower_layers": model.cfg.vision.n_layers if model.cfg.vision else 0}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True)) if out is None else out)
        stack.enter_context(exclusive(folder))
        store = RowStore(folder)
        if is_main():
            _require_same(store, folder, now, asked)
            store.check([*chosen, SOURCE])
        store.begin({"at": at, "asked": asked, "units": len(units), "provenance": now.to_json(), **layout})
        if is_main() and store.has(0) and now.exact["torch hooks"]:  # no digest can tell that one was edited
            _require_unchanged(store, folder, next(in_groups(path, [prepare(units[0])], work)))
        run_pooled(path, units, prepare, work, store, "Collecting", progress=progress)
        if out is None:
            return from_main(lambda: _in_memory(Collected.load(folder)))
        from_main(lambda: None)  # the others wait until the main process has written the last rows
        return Collected.load(folder)


def _check(model: HookedLVLM, rows: list[Row], names: list[str], at: At) -> None:
    if not rows:
        raise InputError("there are no rows to collect")
    in_tower = [name for name in names if name.startswith(VISION)]
    if in_tower and at in ("question", "reply"):
        raise InputError(f"{in_tower[0]} holds patches of the image, and none of the {at}; pass at='image' or 'last'")
    if in_tower and at == "image" and in_tower != names:
        raise InputError("the tower has a row per patch and the decoder one per token; collect them in two calls")
    for name in names:
        if has_keys(name):
            raise InputError(f"{name} has a column per token, so its rows differ in length; use run_with_cache")
        if model.hook_dict[name].pos_dim is None and at != "image" and name not in in_tower:
            raise InputError(f"{name} exists at image tokens only; pass at='image'")
    for row in rows:
        model.prompter.chat(row.prompt, row.image is not None)  # refuses a bad prompt before the long run
        if in_tower and row.image is None:
            raise InputError(f"{in_tower[0]} is on the vision side, but row {row.number} has no image")
        if (
            (at == "image" and row.image is None)
            or (at == "reply" and not row.reply)
            or (at == "question" and not row.prompt)
        ):
            raise InputError(f"at={at!r}, but row {row.number} has no {at}")


def _require_same(store: RowStore, folder: Path, now: Provenance, asked: str) -> None:
    if store.about:
        before = Provenance.from_json(store.about["provenance"])
        before.require(now, f"{folder}: an earlier run", exact=True, remedy=RESUME_REMEDY)
        if store.about["asked"] != asked:
            raise InputError(f"{folder}: an earlier run collected other rows, names or tokens; {RESUME_REMEDY}")


def _require_unchanged(store: RowStore, folder: Path, first: Mapping[str, Tensor]) -> None:
    """Refuse stored rows unless they begin with these, up to rounding."""
    for name, rows in first.items():
        tolerance = max(1e-3, 8 * torch.finfo(rows.dtype).eps) if rows.is_floating_point() else 0
        if (store.mapped(name)[: len(rows)] - rows).float().norm() > tolerance * rows.float().norm():
            raise InputError(
                f"{folder}: an earlier run got another {name}, so a torch hook has changed; {RESUME_REMEDY}"
            )


def _prepare(path: PrefixPath, names: list[str], at: At, rows: tuple[Row, ...]) -> Prepared[_Unit]:
    in_decoder = any(not name.startswith(VISION) for name in names)
    if not (in_decoder and at == "last" and rows[0].image is not None and "hook_unembed" not in names):
        return Prepared((rows, None), Need(0, path.budget.slots), 0)  # by itself
    scene = Scene(path, rows[0].image, seed=0)
    asked = Asked(scene.clean, [path.suffix(row.prompt) for row in rows])
    return Prepared((rows, asked), asked.need(), scene.nbytes)


def _read(path: PrefixPath, names: list[str], at: At, units: list[_Unit]) -> Iterator[dict[str, Tensor]]:
    in_tower = [name for name in names if name.startswith(VISION)]
    in_decoder = [name for name in names if name not in in_tower]
    shared = iter(read([asked for _, asked in units if asked], keep=in_decoder, margins=False))
    for rows, asked in units:
        found = _read_tower(path, rows, in_tower, at) if in_tower else {}
        if asked:
            found |= dict(zip(in_decoder, next(shared).kept, strict=True))
            found[SOURCE] = torch.tensor([row.number for row in rows], device="cpu")
        elif in_decoder:
            found |= _read_decoder(path, rows, in_decoder, at)
        yield {name: found[name] for name in (*names, SOURCE)}


def _read_tower(path: PrefixPath, unit: tuple[Row, ...], names: list[str], at: At) -> dict[str, Tensor]:
    """The tower sees no prompt, so one run of it serves all the rows."""
    with path.machine.running():
        _, cache = path.model.run_with_cache("", image=unit[0].image, names_filter=names, stop_at_layer=0, device="cpu")
    kept = {name: cache.patches(name)[0] if at == "image" else cache.patch_means(name) for name in names}
    counts = {len(rows): name for name, rows in kept.items()}
    if len(counts) > 1:
        found = " and ".join(f"{name} {count}" for count, name in counts.items())
        raise InputError(f"for one photo, the numbers of rows differ ({found}); collect them in separate calls")
    source = torch.tensor([row.number for row in unit], device="cpu").repeat_interleave(len(kept[names[0]]))
    return {name: torch.cat([rows] * len(unit)) for name, rows in kept.items()} | {SOURCE: source}


def _read_decoder(path: PrefixPath, unit: tuple[Row, ...], names: list[str], at: At) -> dict[str, Tensor]:
    size = max(1, min(_ROWS_PER_BATCH, path.tokens_per_pass // 64))
    parts = [_read_plainly(path, rows, names, at) for rows in batched(unit, size, strict=False)]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _read_plainly(path: PrefixPath, rows: tuple[Row, ...], names: list[str], at: At) -> dict[str, Tensor]:
    model, kept = path.model, {}
    inputs = model.prepare([row.prompt for row in rows], image=rows[0].image, reply=[row.reply for row in rows])
    # With the padding behind, each token has the rotary position that it has when its prompt runs alone.
    order = inputs["attention_mask"].argsort(dim=1, descending=True, stable=True)
    inputs = inputs.changed({name: inputs[name].gather(1, order) for name in PER_TOKEN if name in inputs})

    def keep(activation: Tensor, hook: Any) -> None:
        kept[hook.name] = (
            activation.clone() if hook.pos_dim is None else activation[getattr(hook.positions, at)]
        ).cpu()

    with path.machine.running([(name, keep) for name in names]):
        model(inputs, return_type="logits" if "hook_unembed" in names else None)
    counts = getattr(model.positions(inputs), at).sum(1).cpu()
    source = torch.tensor([row.number for row in rows], device="cpu").repeat_interleave(counts)
    return {name: kept[name] for name in names} | {SOURCE: source}


def _in_memory(collected: Collected) -> Collected:
    tensors = {name: tensor.clone() for name, tensor in collected.items()}
    return replace(collected, tensors=tensors, source=collected.source.clone())
