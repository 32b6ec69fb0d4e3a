"""How often the host waits for a device. `pytest --device one-gpu -s tests/devices/test_waits.py` prints the counts."""

import pytest
import simulated
import tiny
from conftest import write_coco

from ictlens import build_questions, collect, evaluate
from ictlens.tasks.base import Item

pytestmark = pytest.mark.simulated


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("many"), 32, seed=2)


def few(counts, photos, what):
    print(f"\n{what}: {counts['waits'] / photos:.1f} waits and {counts['copies'] / photos:.1f} copies per photo")
    assert counts["waits"] <= 10 * photos


@pytest.mark.parametrize(
    ("kind", "method"), [("llava", "plain"), ("qwen2_5_vl", "plain"), ("idefics3", "plain"), ("idefics3", "tiled")]
)
def test_yes_no_questions_wait_at_most_ten_times_a_photo(kind, method, many):
    model = tiny.place(tiny.build(kind, tiling=False if kind == "idefics3" else None), "one-gpu")
    model.id  # noqa: B018  # the first look at a model sketches each of its weights
    with simulated.counted() as counts:
        evaluate(model, build_questions(many), methods=[method], max_new_tokens=1, progress=False)
    few(counts, len(many), f"{kind}, {method}")


@pytest.mark.parametrize("job", ["steered", "vcd", "look-again", "vicrop", "captions", "collect"])
def test_other_jobs_wait_at_most_ten_times_a_photo(model, ict, many, job):
    twin = tiny.place(model, "one-gpu")
    questions, options = build_questions(many), {"steering": ict, "progress": False}
    captions = [Item(number, photo.image, "Describe it.") for number, photo in enumerate(many)]
    work = {
        "steered": lambda: evaluate(twin, questions, methods=["ict", "ict-plus"], **options),
        "vcd": lambda: evaluate(twin, questions, methods=["vcd"], **options),
        "look-again": lambda: evaluate(twin, questions, methods=["ict-plus+look-again"], **options),
        "vicrop": lambda: evaluate(twin, questions, methods=["vicrop"], **options),
        "captions": lambda: evaluate(twin, captions, methods=["ict"], max_new_tokens=16, **options),
        "collect": lambda: collect(twin, questions, lambda name: name.endswith("hook_z"), progress=False),
    }[job]
    twin.id  # noqa: B018
    with simulated.counted() as counts:
        work()
    few(counts, len(many), job)
