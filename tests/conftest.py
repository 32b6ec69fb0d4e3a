import gc
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import simulated
import tiny
import torch
from PIL import Image

from ictlens import ICT, build_questions, load_coco
from ictlens.cli import main

NAMES = ["cat", "dog", "cup", "ball", "kite", "boat"]


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=[*simulated.PLACEMENTS, "all", "cuda"],
        help="put `family` and `twin` on simulated accelerators or a real GPU, and run tests/devices",
    )
    parser.addoption("--every-family", action="store_true", help="also in the tests that are marked `few_families`")


def pytest_configure(config):
    if config.getoption("device") == "cuda":  # with TF32 off, a GPU meets the CPU's tolerances
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    elif config.getoption("device"):
        simulated.register()


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through every object of torch and transformers


def pytest_unconfigure():
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.config.getoption("device") == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
        if item.get_closest_marker("simulated"):
            pytest.skip("needs the simulated devices")


def pytest_generate_tests(metafunc):
    chosen = metafunc.config.getoption("device")
    if chosen and "placement" in metafunc.fixturenames:
        metafunc.parametrize(
            "placement", simulated.PLACEMENTS if chosen == "all" else [chosen], indirect=True, scope="session"
        )


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        kind = item.callspec.params.get("cpu_family") if hasattr(item, "callspec") else None
        return kind in (None, *tiny.FEW) or not item.get_closest_marker("few_families")

    if not config.getoption("every_family"):
        config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
        items[:] = filter(is_wanted, items)


def pytest_ignore_collect(collection_path, config):
    return (collection_path == Path(__file__).parent / "devices" and not config.getoption("device")) or None


def picture(seed, size=(60, 44)):
    """Smooth random colours."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def write_coco(folder, count, seed=0, name="photo{}.png"):
    """`count` photos with one to three objects each, in folder/images, and folder/instances.json."""
    (folder / "images").mkdir(parents=True)
    rng, images, annotations = np.random.default_rng(seed), [], []
    for number in range(1, count + 1):
        width, height = [(60, 44), (48, 48), (40, 56)][number % 3]
        picture(1000 * seed + number, (width, height)).save(folder / "images" / name.format(number))
        images.append({"id": number, "file_name": name.format(number), "width": width, "height": height})
        for category in rng.permutation(len(NAMES))[: 1 + number % 3].tolist():
            box = [int(rng.integers(8, 18)), int(rng.integers(8, 18)), 14, 14]
            annotations.append({"id": len(annotations), "image_id": number, "category_id": category, "bbox": box})
    categories = [{"id": number, "name": each} for number, each in enumerate(NAMES)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "instances.json").write_text(json.dumps(document))
    return load_coco(folder / "instances.json", folder / "images")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("ICTLENS_CACHE", str(tmp_path / "ictlens-cache"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets-cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)


@pytest.fixture(scope="session", autouse=True)
def _isolated_fixtures(tmp_path_factory):
    """Shared fixtures are made before `_isolated` takes hold."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ICTLENS_CACHE", str(tmp_path_factory.mktemp("ictlens-cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _one_thread(request):
    """Small models lose more to threads than they gain."""
    if request.config.getoption("markexpr") != "real":
        torch.set_num_threads(1)


@pytest.fixture(scope="session")
def shared():
    """The folder of real photos, questions and configs that docs/contributing.md describes."""
    folder = Path(os.environ.get("ICTLENS_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("no real test data; set ICTLENS_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def placement(request):
    """Where `family` and `twin` run: "cpu", or under `--device` "cuda" or one of `simulated.PLACEMENTS`."""
    return getattr(request, "param", "cpu")


@pytest.fixture(scope="session")
def device(request):
    """The kind of device that `--device` asks for: "cpu", "cuda" or "sim"."""
    return {None: "cpu", "cuda": "cuda"}.get(request.config.getoption("device"), "sim")


@pytest.fixture(autouse=True)
def _float64(request, monkeypatch):
    if "placement" in request.fixturenames:
        monkeypatch.setattr(simulated.Backend, "float64", request.getfixturevalue("placement") != "no-float64")


@pytest.fixture(scope="session", params=tiny.KINDS)
def cpu_family(request, tmp_path_factory):
    """A small model of each family in turn, on the CPU."""
    return tiny.build(request.param, tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="session")
def family(cpu_family, placement):
    """The same model, where `--device` puts it."""
    return tiny.place(cpu_family, placement)


@pytest.fixture(scope="session")
def photo():
    return picture(0)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("fit"), 16)


@pytest.fixture(scope="session")
def test_photos(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("test"), 8, seed=1)


@pytest.fixture(scope="session")
def questions(test_photos):
    return build_questions(test_photos)


@pytest.fixture(scope="session")
def model(photos):
    """A small LLaVA that answers yes or no."""
    return tiny.make_answering(tiny.build("llava"), photos)


@pytest.fixture(scope="session")
def twin(model, placement):
    """`model`, where `--device` puts it."""
    return tiny.place(model, placement)


@pytest.fixture(scope="session")
def model_folder(model, tmp_path_factory):
    return tiny.save(model, tmp_path_factory.mktemp("llava"))


@pytest.fixture(scope="session")
def ict(model, photos):
    """At a setting that changes answers, whatever tuning chose."""
    return ICT.fit(model, photos, progress=False).at(alpha=3, top_k=4)


@pytest.fixture
def cli(capsys):
    """Runs a command, checks its exit status, and returns what it printed (its one error line, on failure)."""

    def run(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert ended.value.code == status, printed.err
        if not status:
            return printed.out
        assert printed.err.splitlines()[-1].startswith("ictlens: ")
        return printed.err.splitlines()[-1]

    return run


@pytest.fixture
def tab():
    """A page in headless Chromium. What goes wrong in it gathers in `tab.errors`."""
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_context(viewport={"width": 1400, "height": 1300}).new_page()
        page.errors = []
        page.on("pageerror", lambda error: page.errors.append(error))
        page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
        yield page


@pytest.fixture
def commands(model_folder, photos, test_photos, ict, tmp_path, cli):
    """The arguments of `fit`, `eval` and `sweep`, all but --out."""
    fit, test = (
        shutil.copytree(each[0].image.parents[1], tmp_path / name) for name, each in (("a", photos), ("b", test_photos))
    )
    cli("questions", test / "instances.json", "--sampling", "adversarial", "--out", tmp_path / "q.jsonl")
    ict.save(tmp_path / "given.safetensors")
    scoring = [
        "--images",
        test / "images",
        "--questions",
        tmp_path / "q.jsonl",
        "--steering",
        tmp_path / "given.safetensors",
    ]
    return {
        "fit": ["fit", "--model", model_folder, "--images", fit / "images", "--boxes", fit / "instances.json"],
        "eval": ["eval", "--model", model_folder, *scoring],
        "sweep": ["sweep", "--model", model_folder, *scoring],
    }
