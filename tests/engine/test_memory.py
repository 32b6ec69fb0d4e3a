"""The memory plan against counted bytes, and the ways to need less: `max_pixels` and `quantize`."""

import copy
import weakref
from dataclasses import replace

import pytest
import tiny
import torch
import transformers as tf
from conftest import picture, write_coco
from oracle import close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ictlens import ICT, HookedLVLM, InputError, MemoryPlan, Question, ask, evaluate
from ictlens.evaluation import memory
from ictlens.models.budget import Budget
from ictlens.tasks.base import Item
from ictlens.tasks.chair import DESCRIBE
from ictlens.tasks.pope import ask_about

PROMPT, LARGE = "Is there a cat?", picture(0, (96, 64))


class Counted(TorchDispatchMode):
    """The most bytes that the tensors made inside held at one time."""

    def __init__(self):
        super().__init__()
        self.now, self.peak, self._known = 0, 0, set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        given = {id(x.untyped_storage()) for x in tree_leaves(args) if isinstance(x, torch.Tensor)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if id(storage) not in given | self._known:
                self._known.add(id(storage))
                weakref.finalize(storage, self._freed, id(storage), storage.nbytes())
                self.now += storage.nbytes()
                self.peak = max(self.peak, self.now)
        return result

    def _freed(self, key, size):
        self._known.discard(key)
        self.now -= size


@pytest.fixture(scope="module")
def deep():
    """A LLaVA whose keys, values and activations outweigh its weights many times, with 256 image tokens."""
    sizes = {"hidden_size": 64, "intermediate_size": 172, "num_key_value_heads": 4, "num_hidden_layers": 6}
    config, processor = tiny.llava(**sizes, max_position_embeddings=4096)
    config.vision_config.patch_size = processor.patch_size = 2
    config.image_seq_length = 256
    model = HookedLVLM(*tiny.randomise(config, processor))
    model.hf_model.generation_config.eos_token_id = [-1]
    model.image_memo.max_bytes = 2**19
    return model


@pytest.mark.parametrize(("job", "megabytes"), [("pope", 12), ("pope", 40), ("captions", 12), ("fit", 20)])
def test_the_planned_peak_is_within_a_fifth_of_the_counted_one(deep, photos, monkeypatch, job, megabytes):
    plan = MemoryPlan.of(deep, memory._DRIVER + megabytes * 1e6)
    planned, files = plan.job(job, photos=12, methods=1, max_new_tokens=4), [photo.image for photo in photos[:12]]
    monkeypatch.setattr(Budget, "now", lambda *args, **more: plan.budget)
    pairs = [(file, name) for file in files for name in memory._NAMES.split()]
    items = {
        "pope": [Question(at, file, ask_about(name), True) for at, (file, name) in enumerate(pairs)],
        "captions": [Item(at, file, DESCRIBE) for at, file in enumerate(files)],
    }
    deep.image_memo.clear()
    with Counted() as counted:
        if job == "fit":
            ICT.fit(deep, [replace(each, objects=photos[1].objects) for each in photos[:12]], holdout=0, progress=False)
        else:
            evaluate(deep, items[job], max_new_tokens=1 if job == "pope" else 4, controls=False, progress=False)
    print(f"\n{job}: planned {(planned.peak - plan.weights) / 1e6:.1f} MB, counted {counted.peak / 1e6:.1f} MB")
    assert planned.fits and planned.photos > 1
    assert planned.peak - plan.weights == pytest.approx(counted.peak, rel=0.2)
    assert plan.weights + counted.peak <= plan.total


def test_llava_7b_fits_in_24_gb_and_at_4_bits_in_16():
    config, processor = tiny.llava(
        hidden_size=4096, intermediate_size=11008, num_hidden_layers=32, num_attention_heads=32, num_key_value_heads=32
    )
    config.text_config.vocab_size, config.text_config.head_dim, config.image_seq_length = 32064, 128, 576
    config.vision_config = tf.CLIPVisionConfig(
        hidden_size=1024,
        intermediate_size=4096,
        num_hidden_layers=24,
        num_attention_heads=16,
        image_size=336,
        patch_size=14,
    )
    processor.patch_size = 14
    processor.image_processor = tf.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size=336)
    with torch.device("meta"):
        model = HookedLVLM(tf.AutoModelForImageTextToText.from_config(config, dtype=torch.float16), processor)
    plans = [MemoryPlan.of(model, 16e9), MemoryPlan.of(model, 16e9, quantize="4bit"), MemoryPlan.of(model, 24e9)]
    assert plans[0].weights == pytest.approx(2 * 7.063e9, rel=1e-3) and "does not fit" in str(plans[0])
    assert all(plan.job(name).fits for plan in plans[1:] for name in ("fit", "pope", "captions"))
    with pytest.raises(InputError, match="bytes of a GPU"):
        MemoryPlan.of(model)


def test_quantize_takes_the_planned_bytes_and_leaves_the_tower_alone(deep, photo, tmp_path):
    pytest.importorskip("bitsandbytes")
    model = HookedLVLM.from_pretrained(tiny.save(deep, tmp_path), device="cpu", quantize="4bit")
    packed = {name.split(".")[1] for name, weight in model.hf_model.named_parameters() if weight.dtype == torch.uint8}
    assert packed == {"language_model"}
    assert MemoryPlan.of(model).weights == pytest.approx(MemoryPlan.of(deep, quantize="4bit").weights, rel=1e-3)
    with pytest.raises(InputError, match="4bit, 8bit"):
        HookedLVLM.from_pretrained(tmp_path, quantize="5bit")


@pytest.fixture(scope="module")
def qwen():
    return tiny.build("qwen2_5_vl")


def limited(qwen, max_pixels):
    return HookedLVLM(qwen.hf_model, qwen.processor, max_pixels=max_pixels)


@torch.no_grad()
def test_max_pixels_is_the_processors_own_limit(qwen):
    processor = copy.deepcopy(qwen.processor)
    processor.image_processor.size.longest_edge = 640
    small, expected = limited(qwen, 640), HookedLVLM(qwen.hf_model, processor)
    assert torch.equal(small(PROMPT, image=LARGE), expected(PROMPT, image=LARGE))
    close(small.image_token_boxes(LARGE), expected.image_token_boxes(LARGE))
    assert len(small.image_token_boxes(LARGE)) <= 10 < len(qwen.image_token_boxes(LARGE))
    assert small.provenance().preprocessing["max_pixels"] == 640
    assert limited(qwen, 2400).provenance() == qwen.provenance()


@pytest.mark.parametrize("max_pixels", [0, -1, 63, 640.0, True])
def test_a_max_pixels_that_cannot_be_had_is_refused(qwen, model, max_pixels):
    with pytest.raises(InputError, match="at least 64"):
        limited(qwen, max_pixels)
    with pytest.raises(InputError, match="Qwen2-VL and later"):
        limited(model, 640)


def test_a_fit_keeps_the_size_that_it_was_made_with(qwen, tmp_path):
    small, photos = limited(qwen, 640), write_coco(tmp_path, 4)
    ICT.fit(small, photos, holdout=0, progress=False).save(tmp_path / "fit.safetensors")
    own, reduced = ICT.fit(qwen, photos, holdout=0, progress=False), ICT.load(tmp_path / "fit.safetensors")
    oldest = replace(own, origin=replace(own.origin, image_settings={}))

    def said(model, fit):
        return ask(model, PROMPT, image=LARGE, steering=fit, method="ict", max_new_tokens=4).plain.text

    assert said(qwen, reduced) == said(small, reduced) != said(qwen, own) == said(small, own) == said(small, oldest)
    with pytest.raises(InputError, match=r"from_pretrained.*max_pixels=2400"), small.hooks(own.hooks()):
        pass


def test_the_checkpoints_size_is_lowered_only_if_memory_forbids_it(qwen, tmp_path, monkeypatch):
    processor = copy.deepcopy(qwen.processor)
    processor.image_processor.size.longest_edge = 64 * 2**14
    folder = tiny.save(HookedLVLM(qwen.hf_model, processor), tmp_path)
    assert HookedLVLM.from_pretrained(folder, device="cpu").prompter.max_pixels is None
    monkeypatch.setattr("ictlens.models.budget.free_bytes", lambda device: 20_000_000)
    with pytest.warns(UserWarning, match="too little free memory. Using max_pixels=131072"):
        assert HookedLVLM.from_pretrained(folder, device="cpu").provenance().preprocessing["max_pixels"] == 131072
    assert HookedLVLM.from_pretrained(folder, device="cpu", max_pixels=10**6).prompter.max_pixels == 10**6
