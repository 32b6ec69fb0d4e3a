"""POPE's and RePOPE's questions, the photos that they name, and other COCO photos to fit on."""

import json
import os
import zipfile
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from ictlens.core.errors import InputError
from ictlens.core.files import digest, json_bytes, seed_from
from ictlens.core.image_files import image_in, images_in
from ictlens.core.images import open_image
from ictlens.core.lock import exclusive
from ictlens.core.ownership import Kind
from ictlens.core.photo_ids import image_key
from ictlens.core.progress import track
from ictlens.core.records import read_records
from ictlens.core.writing import check_folder, write_bytes
from ictlens.data.download import check_downloads, download, require_sha256
from ictlens.data.hub import is_hub_copy, raw_rows
from ictlens.data.sources import SUBSETS, Layout, Sources

PARTS = ("pope", "gqa", "fit")

_CONNECTIONS = 8
_GQA_SPLITS = (("val_balanced_images", "val"), ("val_all_images", "val"), ("train_balanced_images", "train"))


def fetch(
    out: str | os.PathLike[str],
    *,
    parts: Collection[str] = PARTS,
    gqa: str | os.PathLike[str] = "lmms-lab-encoder/GQA",
    fit_photos: int = 700,
    sources: Sources | None = None,
    progress: bool = True,
) -> list[str]:
    """Fill a data folder, and say what is in it. What is already there is not fetched again.

    The question files always come. `pope` adds the COCO photos that they name; `gqa` adds GQA's, from a hub
    copy or a folder; `fit` adds `fit_photos` annotated COCO photos that no COCO or A-OKVQA question names.
    """
    if unknown := set(parts) - set(PARTS):
        raise InputError(f"unknown part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    layout, sources = Layout(Path(out)), sources or Sources()
    with exclusive(layout.root):
        _check_folder(layout, parts, sources)
        named: dict[Path, set[str]] = {}
        for subset in SUBSETS:
            download(
                sources.questions(subset),
                layout.questions(subset),
                partial(_check_questions, subset, sources),
            )
            named.setdefault(layout.images(subset), set()).update(
                row.text("image") for row in read_records(layout.questions(subset))
            )
        coco, from_gqa = layout.images("coco"), layout.images("gqa")
        report = [f"{len(SUBSETS)} question files in {layout.questions('').parent}"]
        if "pope" in parts:
            _coco_photos(named[coco], coco, sources, progress)
            report.append(f"{len(named[coco])} COCO photos in {coco}")
        if "fit" in parts:
            names = _fit_annotations(layout, sources, fit_photos, without=named[coco])
            _coco_photos(names, layout.fit_images, sources, progress)
            report.append(f"{len(names)} photos to fit on in {layout.fit_images}, with {layout.fit_instances}")
        if "gqa" in parts:
            _gqa_photos(named[from_gqa], from_gqa, gqa, progress)
            report.append(f"{len(named[from_gqa])} GQA photos in {from_gqa}")
    return report


def _check_folder(layout: Layout, parts: Collection[str], sources: Sources) -> None:
    """Raise before the first download if a file is in the way. Photos that are there are used, never replaced."""
    if layout.samples_note.exists():
        raise InputError(f"{layout.root}: holds the samples, which must not mix with real data; choose another folder")
    folders = {
        "pope": [layout.images("coco")],
        "gqa": [layout.images("gqa")],
        "fit": [layout.annotations.parent, layout.fit_images],
    }
    for folder in [layout.questions("").parent, *(each for part in parts for each in folders[part])]:
        check_folder(folder)
        check_downloads(folder)
    checks = {layout.questions(subset): partial(_check_questions, subset, sources) for subset in SUBSETS}
    if "fit" in parts:
        _FIT_INSTANCES.check(layout.fit_instances)
        checks[layout.annotations] = partial(require_sha256, sources.annotations_sha256)
    for path, check in checks.items():
        try:
            if path.exists():
                check(path)
        except (InputError, OSError) as error:
            raise InputError(
                f"{path}: is not the published file ({error}); move it, or choose another folder"
            ) from error


def _is_fit_instances(path: Path) -> bool:
    """Ours lists its photos in a seeded order, has no outlines, and is laid out as `json_bytes` does it."""
    data = path.read_bytes()
    coco = json.loads(data)
    order = [seed_from(row["id"]) for row in coco["images"]]
    boxes_only = bool(coco["annotations"]) and all(row["segmentation"] == [] for row in coco["annotations"])
    return order == sorted(order) and boxes_only and data == json_bytes(coco)


_FIT_INSTANCES = Kind("the annotations", _is_fit_instances)


def _check_questions(subset: str, sources: Sources, path: Path) -> None:
    values = [[row.get(name) for name in ("image", "text", "label")] for row in read_records(path)]
    if digest(values) != sources.question_digests[subset]:
        raise InputError("its questions are not the published ones")


def _coco_photos(names: Collection[str], folder: Path, sources: Sources, progress: bool) -> None:
    """COCO publishes no checksum per photo, so each is decoded in full."""
    pool = ThreadPoolExecutor(_CONNECTIONS)
    try:
        jobs = [
            pool.submit(download, f"{sources.coco}/val2014/{name}", image_in(folder, name), open_image)
            for name in sorted(names)
        ]
        for job in track(jobs, f"Fetching {folder}", show=progress):
            job.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _fit_annotations(layout: Layout, sources: Sources, count: int, *, without: Collection[str]) -> list[str]:
    """Write the annotations of `count` val2014 photos, and return their names. A larger count keeps a smaller's."""
    archive = layout.annotations
    download(
        f"{sources.coco}/annotations/{archive.name}",
        archive,
        partial(require_sha256, sources.annotations_sha256),
    )
    with zipfile.ZipFile(archive) as files:
        coco = json.loads(files.read("annotations/instances_val2014.json"))
    annotated, taken = {row["image_id"] for row in coco["annotations"]}, set(map(image_key, without))
    free = [row for row in coco["images"] if row["id"] in annotated and image_key(row["file_name"]) not in taken]
    images = sorted(free, key=lambda row: seed_from(row["id"]))[:count]
    ids = {row["id"] for row in images}
    boxes = [{**row, "segmentation": []} for row in coco["annotations"] if row["image_id"] in ids]
    _FIT_INSTANCES.write(layout.fit_instances, json_bytes({**coco, "images": images, "annotations": boxes}))
    return [row["file_name"] for row in images]


def _gqa_photos(names: Collection[str], folder: Path, source: str | os.PathLike[str], progress: bool) -> None:
    missing = {Path(name).stem: name for name in names if not image_in(folder, name).exists()}
    found = _gqa_files(source, missing)
    for _ in track(list(missing), f"Fetching {folder}", show=progress):
        key, data = next(found, (None, b""))
        if key is None:
            raise InputError(f"{source}: lacks {len(missing)} of the GQA photos, such as {min(missing.values())}")
        write_bytes(image_in(folder, missing.pop(key)), data)


def _gqa_files(source: str | os.PathLike[str], wanted: Collection[str]) -> Iterator[tuple[str, bytes]]:
    """Each photo that is still wanted, by its id."""
    if not is_hub_copy(source):
        yield from ((path.stem, path.read_bytes()) for path in images_in(source) if path.stem in wanted)
        return
    for config, split in _GQA_SPLITS:
        for data, row in raw_rows(source, name=config, split=split, streaming=True):
            if str(row.get("id")) in wanted:
                yield str(row.get("id")), data
