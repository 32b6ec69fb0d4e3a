"""Detectors, on small random-weight models of the real classes."""

import shutil
import string

import pytest
import torch
import transformers as tf
from conftest import NAMES, picture
from PIL import Image
from torchvision.transforms import v2

from ictlens import ICT, CocoBoxes, InputError, Photo, build_questions, load_detector
from ictlens.core.files import cache_folder, digest, write_json
from ictlens.core.images import Box
from ictlens.data.boxes import locate
from ictlens.data.photos import identify

BERT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL = {"d_model": 32, "num_queries": 12, "encoder_layers": 1, "decoder_layers": 2}
SMALL |= {
    f"{side}_{size}": value
    for side in ("encoder", "decoder")
    for size, value in (("ffn_dim", 32), ("attention_heads", 2))
}
AS_TENSOR = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
SIZE = {"shortest_edge": 64, "longest_edge": 96}


def bert_tokenizer():
    """With BERT's ids for the marks that Grounding DINO looks for."""
    words = [f"[unused{number}]" for number in range(1030)]
    for number, token in {
        0: "[PAD]",
        100: "[UNK]",
        101: "[CLS]",
        102: "[SEP]",
        103: "[MASK]",
        1012: ".",
        1029: "?",
    }.items():
        words[number] = token
    words += [*NAMES, *(start + letter for start in ("", "##") for letter in string.ascii_lowercase)]
    return tf.BertTokenizer(vocab={word: number for number, word in enumerate(words)})


@pytest.fixture(scope="module")
def dino(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("dino"), bert_tokenizer()
    swin = tf.SwinConfig(embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, window_size=2, out_indices=[2, 3, 4])
    torch.manual_seed(0)
    config = tf.GroundingDinoConfig(backbone_config=swin, text_config={**BERT, "vocab_size": len(tokenizer)}, **SMALL)
    tf.GroundingDinoForObjectDetection(config).save_pretrained(folder)
    tf.GroundingDinoProcessor(
        tf.GroundingDinoImageProcessor(size={"height": 128, "width": 128}), tokenizer
    ).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def detr(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detr")
    resnet = tf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_indices=[2])
    torch.manual_seed(0)
    labels = dict(enumerate(["N/A", *(name.title() for name in NAMES[:3])]))
    model = tf.DetrForObjectDetection(tf.DetrConfig(backbone_config=resnet, id2label=labels, init_std=0.3, **SMALL))
    model.save_pretrained(folder)
    tf.DetrImageProcessor(size=SIZE).save_pretrained(folder)
    return folder


@pytest.fixture
def files(tmp_path):
    for seed in (0, 1):
        picture(seed).convert("L" if seed else "RGBA").save(tmp_path / f"{seed}.png")
    return [tmp_path / "0.png", tmp_path / "1.png"]


def flat(found):
    return {name: pytest.approx([value for box in boxes for value in box], abs=0.01) for name, boxes in found.items()}


def as_expected(names, scores, boxes):
    found = {}
    for _, name, box in sorted(
        zip(scores.tolist(), names, boxes.clamp(min=0).minimum(torch.tensor([60, 44] * 2)).tolist(), strict=True),
        reverse=True,
    ):
        found.setdefault(name, []).extend(box)
    return found


def test_grounding_dino_gives_the_boxes_of_its_own_post_processing(dino, files):
    names, detector = ["cat", "dog"], load_detector(dino, threshold=0.3)
    processor, model = tf.AutoProcessor.from_pretrained(dino), tf.GroundingDinoForObjectDetection.from_pretrained(dino)
    inputs = processor(images=Image.open(files[0]).convert("RGB"), text=[names], return_tensors="pt")
    outputs = model(**inputs)
    outputs.logits[..., [0, 2, 4, 5]] = -torch.inf  # the start, the stops and the end
    result = processor.post_process_grounded_object_detection(outputs, threshold=0.3, target_sizes=[(44, 60)])[0]
    best = outputs.logits[0].max(1)
    labels = [names[token // 2] for token in best.indices[best.values.sigmoid() > 0.3].tolist()]
    assert labels
    together = detector.detect(files, [names, ["kite", "hot dog", "cup"]])
    assert flat(together[0]) == as_expected(labels, result["scores"], result["boxes"])
    assert flat(together[1]) == as_lists(detector.detect(files[1:], [["kite", "hot dog", "cup"]])[0])
    assert set(together[1]) <= {"kite", "hot dog", "cup"}


def as_lists(found):
    return {name: [value for box in boxes for value in box] for name, boxes in found.items()}


def test_a_fixed_class_detector_gives_the_boxes_of_the_pipeline(detr, files):
    detector = load_detector(detr, threshold=0.1)
    assert detector.vocabulary == NAMES[:3]
    found = detector.detect(files, [NAMES, NAMES])[0]
    rows = tf.pipeline("object-detection", model=str(detr), device="cpu")(
        Image.open(files[0]).convert("RGB"), threshold=0.1
    )
    rows = [row for row in rows if row["label"] != "N/A"]
    boxes = torch.tensor([list(row["box"].values()) for row in rows]).float()
    expected = as_expected([row["label"].lower() for row in rows], torch.tensor([row["score"] for row in rows]), boxes)
    assert expected and as_lists(found).keys() == expected.keys()
    for name, values in as_lists(found).items():
        assert values == pytest.approx(expected[name], abs=1)  # the pipeline rounds


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A small original model, and a function that loads it from a .pth file."""
    pytest.importorskip("groundingdino.models", exc_type=ImportError)
    from ictlens.data.detectors.original_dino import OriginalGroundingDino, build

    folder, tokenizer = tmp_path_factory.mktemp("original"), bert_tokenizer()
    tokenizer.save_pretrained(folder)
    tf.BertConfig(**BERT, vocab_size=len(tokenizer)).save_pretrained(folder)
    small = {"text_encoder_type": str(folder), "enc_layers": 1, "dec_layers": 1, "num_queries": 12}
    small["dim_feedforward"] = 32
    torch.manual_seed(0)
    model = build(settings=small).eval()
    torch.save({"model": {f"module.{name}": value for name, value in model.state_dict().items()}}, folder / "dino.pth")
    return model, lambda **more: OriginalGroundingDino(
        folder / "dino.pth", threshold=0, settings=small | more, device="cpu"
    )


@pytest.mark.parametrize("kind", ["dino", "detr", "original"])
def test_a_photos_boxes_depend_on_neither_its_batch_nor_the_default_device(kind, request, files, monkeypatch):
    source = request.getfixturevalue(kind)
    if kind == "original":  # which is slow at its own 800 pixels
        monkeypatch.setattr("ictlens.data.detectors.original_dino._PIXELS.transforms", [v2.Resize(96), *AS_TENSOR])
    load = source[1] if kind == "original" else lambda: load_detector(source, threshold=0, device="cpu")
    picture(2, (44, 48)).save(files[1])
    names = [NAMES[:3], ["kite", "hot dog", "cup", "boat"]]
    alone = load().detect(files[:1], names[:1])[0]
    with torch.device("meta"):
        together = load().detect(files[::-1], names[::-1])[1]
    assert alone and together == alone


@pytest.mark.parametrize("kind", ["dino", "detr"])
def test_a_detector_is_loaded_on_the_device_that_is_asked_for(kind, request, monkeypatch):
    devices = []
    monkeypatch.setattr(tf.PreTrainedModel, "to", lambda model, device: devices.append(device) or model)
    load_detector(request.getfixturevalue(kind), device="cuda:3")
    assert devices == ["cuda:3"]


@pytest.mark.parametrize(
    ("kind", "file", "old", "new"),
    [
        ("dino", "processor_config.json", '"height": 128', '"height": 96'),
        ("dino", "config.json", '"positional_embedding_temperature": 20', '"positional_embedding_temperature": 30'),
        ("dino", "tokenizer.json", '"kite"', '"bird"'),
        ("detr", "preprocessor_config.json", '"shortest_edge": 64', '"shortest_edge": 32'),
        ("detr", "config.json", '"Cat"', '"Bird"'),
    ],
)
def test_a_detectors_key_holds_all_that_its_boxes_depend_on(kind, file, old, new, request, tmp_path):
    folder = shutil.copytree(request.getfixturevalue(kind), tmp_path / "copy")
    before = load_detector(folder).key
    assert before == load_detector(folder).key != load_detector(folder, threshold=0.2).key
    (folder / file).write_text((folder / file).read_text().replace(old, new))
    assert load_detector(folder).key != before


def test_the_originals_key_holds_its_settings(original):
    _, load = original
    assert load().key == load().key != load(pe_temperatureH=30).key


def test_the_original_grounding_dino_runs_from_a_pth_file(original, files):
    from groundingdino.util import get_tokenlizer

    model, load = original
    (found,) = load().detect(files[:1], [["cat", "dog"]])
    assert set(found) <= {"cat", "dog"} and sum(map(len, found.values())) == 12
    assert get_tokenlizer.get_pretrained_language_model.__module__ == get_tokenlizer.__name__

    # The adapter's mask: phrases that may not see each other read as they would alone.
    bert = tf.BertModel(model.bert.config).eval()
    bert.load_state_dict(model.bert.state_dict())
    ids, apart = torch.tensor([[1030, 1012, 1031, 1032]]), torch.block_diag(*torch.ones(2, 2, 2))[None].bool()
    joint = model.bert(ids, attention_mask=apart, position_ids=torch.tensor([[0, 1, 0, 1]])).last_hidden_state
    torch.testing.assert_close(joint[:, 2:], bert(ids[:, 2:]).last_hidden_state)


def test_a_file_that_is_no_checkpoint_is_refused(tmp_path):
    (tmp_path / "x.pth").write_text("hello")
    with pytest.raises(InputError, match="not a Grounding DINO checkpoint"):
        load_detector(tmp_path / "x.pth")


class Counting:
    """Finds a cat in everything, in two places."""

    name, vocabulary = "counting", ("cat", "dog")

    def __init__(self, key):
        self.key, self.batches = key, []

    def detect(self, images, names):
        self.batches.append({Image.open(image).size for image in images})
        return [{"cat": [Box(10, 10, 20, 20), Box(25, 25, 35, 35)]} if "cat" in wanted else {} for wanted in names]


def test_boxes_are_kept_on_disk_per_detector_and_batches_hold_one_size(photos):
    first, again, other = Counting("a"), Counting("a"), Counting("b")
    located = [locate(photos, detector, identify(photos)) for detector in (first, again, other)]
    assert located[0] == located[1] and not again.batches and other.batches == first.batches
    assert len(first.batches) < len(photos) and all(len(sizes) == 1 for sizes in first.batches)
    for before, after in zip(photos, located[0], strict=True):
        assert {name: len(boxes) for name, boxes in after.objects.items()} == {
            name: 2 * (name == "cat") for name in before.objects
        }


def test_boxes_are_found_all_the_same_when_the_cache_cannot_be_written(photos, monkeypatch):
    expected = locate(photos, Counting(None), identify(photos))
    monkeypatch.setenv("ICTLENS_CACHE", str(photos[0].image))
    assert locate(photos, Counting("a"), identify(photos)) == expected


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:9],
        lambda data: data.replace(b"25", b"26"),
        lambda _: b"\xff",
        lambda _: b"[]",
        lambda _: b"{}",
    ],
)
def test_a_damaged_cache_file_is_replaced(damage, photos):
    expected, last = locate(photos, Counting("a"), identify(photos)), Counting("a")
    for file in cache_folder("boxes").iterdir():
        file.write_bytes(damage(file.read_bytes()))
    assert locate(photos, Counting("a"), identify(photos)) == locate(photos, last, identify(photos)) == expected
    assert not last.batches


def test_boxes_that_were_cached_when_batches_could_change_them_are_not_used(photos):
    unknown = [Photo(photos[0].image)]
    ids = identify(unknown)
    name = digest("a", ids[photos[0].image].digest, ["cat", "dog"])
    write_json(cache_folder("boxes") / f"{name}.json", {"dog": [[0, 0, 5, 5]]})
    assert list(locate(unknown, Counting("a"), ids)[0].objects) == ["cat"]


def test_a_photo_of_unknown_contents_takes_what_is_found(photos):
    unknown = [Photo(photos[0].image)]
    (photo,) = locate(unknown, Counting(None), identify(unknown))
    assert list(photo.objects) == ["cat"] and photo.lacks("dog") and not photo.lacks("cup")


def test_questions_with_coco_boxes_fit_as_the_annotations_do(model, photos, ict):
    boxes = CocoBoxes(photos[0].image.parents[1] / "instances.json")
    fitted = ICT.fit(model, build_questions(photos), detector=boxes, progress=False)
    assert torch.equal(fitted.object.shift, ict.object.shift)


def test_fit_needs_only_a_folder_a_pope_file_and_a_detector(cli, model_folder, dino, photos, tmp_path):
    folder, questions = photos[0].image.parents[1], tmp_path / "q.jsonl"
    cli("questions", folder / "instances.json", "--out", questions)
    files = ["--images", folder / "images", "--questions", questions, "--out", tmp_path / "s"]
    assert f"boxes from {dino}" in cli("fit", "--model", model_folder, "--detector", dino, *files)
    ict = ICT.load(tmp_path / "s")
    assert ict.image.n_pairs - ict.object.n_pairs == sum(ict.origin.skipped.values())


def test_fit_needs_only_a_folder_and_a_detector(model, dino, photos):
    detector = load_detector(dino)
    with pytest.raises(InputError, match="256 tokens"):  # this tokenizer spells COCO's names letter by letter
        detector.detect([photos[0].image], [detector.vocabulary])
    detector.vocabulary = NAMES
    assert ICT.fit(model, photos[0].image.parent, detector=detector, progress=False).object.n_pairs >= 12


def test_cocos_names_fit_one_caption_with_the_real_vocabulary(shared, dino):
    detector, words = load_detector(dino), (shared / "configs" / "grounding-dino-tiny" / "vocab.txt").read_text()
    tokenizer = tf.BertTokenizer(vocab={word: number for number, word in enumerate(words.splitlines())})
    assert len(detector.vocabulary) == 80
    assert len(tokenizer.encode(". ".join(detector.vocabulary) + ".")) <= 256
