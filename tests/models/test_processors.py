"""A processor that is another model's is refused."""

import pytest
import tiny

from ictlens import HookedLVLM, InputError


@pytest.mark.parametrize(
    ("kind", "other"),
    [
        ("llava", "qwen2_vl"),
        ("llava", "llava_next"),
        ("llava_next", "llava"),
        ("qwen3_vl", "qwen2_vl"),
        ("gemma3", "idefics3"),
    ],
)
def test_a_processor_of_another_family_is_refused(kind, other):
    with pytest.raises(InputError, match=r"another model's.*AutoProcessor"):
        HookedLVLM(tiny.build(kind).hf_model, tiny.BUILDERS[other]()[1])


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("llava", lambda processor: setattr(processor, "patch_size", 4)),
        ("llava", lambda processor: setattr(processor.image_processor, "crop_size", {"height": 16, "width": 16})),
        ("idefics3", lambda processor: setattr(processor, "image_seq_len", 4)),
        ("internvl", lambda processor: setattr(processor, "image_seq_length", 4)),
        ("qwen2_vl", lambda processor: setattr(processor.image_processor, "merge_size", 1)),
    ],
    ids=["patches", "crop", "idefics3 tokens", "internvl tokens", "merging"],
)
def test_a_processor_of_another_size_of_the_family_is_refused(kind, change, photo):
    hf_model, processor = tiny.randomise(*tiny.BUILDERS[kind]())
    change(processor)
    with pytest.raises(InputError, match=r"another model's.*AutoProcessor"):
        HookedLVLM(hf_model, processor)("Is there a cat?", image=photo)


def test_a_tokenizer_alone_is_refused():
    model = tiny.build("llava")
    with pytest.raises(InputError, match="takes no images"):
        HookedLVLM(model.hf_model, model.tokenizer)
