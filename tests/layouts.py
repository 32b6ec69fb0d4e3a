"""Benchmarks laid out as their authors publish them."""

import datasets
from conftest import picture

from ictlens.tasks.mme import PRESETS

PAIR = "Is there a cat? Please answer yes or no.\tYes\r\nIs there a dog? Please answer yes or no.\tNo\r\n"


def write_mme(root, categories=PRESETS["all"]):
    for number, category in enumerate(categories):
        nested = category in ("artwork", "celebrity", "landmark", "posters", "scene")
        images = root / category / ("images/toy_dataset" if category == "artwork" else "images" * nested)
        texts = root / category / ("questions_answers_YN" * nested)
        for folder in (images, texts):
            folder.mkdir(parents=True, exist_ok=True)
        for index, name in enumerate(("a.jpg", "b.png")):
            picture(500 + 2 * number + index).save(images / name)
            (texts / f"{name[0]}.txt").write_bytes(PAIR.encode())
    return root


def write_hub_copy(folder, rows, *, config="default", split="test", column="image"):
    """Parquet files and a card, as a data set's repository holds them."""
    folder.mkdir(exist_ok=True)
    table = datasets.Dataset.from_list([{**row, column: {"bytes": row[column], "path": None}} for row in rows])
    table.cast_column(column, datasets.Image()).to_parquet(folder / f"{config}.parquet")
    files = f"  data_files:\n  - split: {split}\n    path: {config}.parquet\n"
    (folder / "README.md").write_text(f"---\nconfigs:\n- config_name: {config}\n{files}---\n")
    return folder
