"""Chat messages, system texts and video give what the processor's own chat template gives."""

import base64
import copy
import io
import shutil

import numpy as np
import pytest
import tiny
import torch
from chats import (
    FIRST,
    SECOND,
    assert_same,
    by_the_processor,
    by_the_processor_with_pyav,
    dialogue,
    image,
    turn,
    write_video,
)
from conftest import picture
from oracle import close
from PIL import ExifTags, Image
from qwen_vl_reference import write_checkpoint
from test_positions import words
from test_real_configs import EXPECTED, on_meta

from ictlens import HookedLVLM, InputError, Positions

pytestmark = pytest.mark.usefixtures("no_grad")

WITH_VIDEO = ("llava_onevision", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "smolvlm", "internvl")


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "clip.mp4", [picture(n, (48, 32)) for n in range(6)])


@pytest.fixture(scope="module")
def onevision():
    return tiny.build("llava_onevision")


def check_dialogue(model, **options):
    batch = [dialogue(), [turn("user", "Compare", image(SECOND), "with a cat")], [turn("user", "No image")]]
    inputs = model.prompter(batch)
    assert_same(inputs, by_the_processor(model, batch, padding=True, padding_side="left", **options))
    assert [[each.size for each in row] for row in inputs.pictures] == [[FIRST.size, SECOND.size], [SECOND.size], []]
    asked = words(model, inputs["input_ids"], positions(model, inputs).question)
    assert ["".join(each.split()) for each in asked] == ["IsaDoginthisone?", "Comparewithacat", "Noimage"]

    begun = [*dialogue(), turn("assistant", "Yes, a brown dog")]
    inputs = model.prompter(begun)
    assert_same(inputs, by_the_processor(model, begun, begun=True, **options))
    assert_same(inputs, model.prompter(dialogue(), reply="Yes, a brown dog"))
    at, ids = positions(model, inputs), inputs["input_ids"]
    assert words(model, ids, at.reply) == ["Yes, a brown dog"]
    assert [words(model, ids, at.word("dog", occurrence=n))[0] for n in range(4)] == ["dog", "dog", "Dog", "dog"]
    assert words(model, ids, at.word("kite")) == ["kite"]

    inputs = model.prompter("Is there a dog?", reply="Yes", system="Is there")
    plain = [{"role": "system", "content": "Is there"}, {"role": "user", "content": "Is there a dog?"}]
    assert_same(inputs, model.prompter([*plain, {"role": "assistant", "content": "Yes"}]))
    assert words(model, inputs["input_ids"], positions(model, inputs).question) == ["Is there a dog?"]
    for word in ("user", "assistant", "helpful", "image", "picture", "row"):
        with pytest.raises(InputError, match="not among"):
            positions(model, model.prompter(dialogue()[1:])).word(word)


def positions(model, inputs):
    """On the CPU, even for a model with no weights."""
    return Positions(model.run.rows(inputs))


def check_video(model, clip, monkeypatch):
    messages = [turn("user", "Watch this. ", {"type": "video", "path": clip}, "What moves?")]
    inputs = model.prompter(messages)
    assert_same(inputs, expected := by_the_processor_with_pyav(model, messages, monkeypatch))
    at, ids = positions(model, inputs), inputs["input_ids"]
    assert "".join(words(model, ids, at.question)[0].split()) == "Watchthis.Whatmoves?"
    assert at.image.any() and torch.equal(at.image_number(0), at.image)
    assert torch.equal(positions(model, expected).image_number(-1), at.image)
    for word in ("frame", "Frame1", "frames", "seconds", "video", "user"):
        with pytest.raises(InputError, match="not among"):
            at.word(word)


def test_a_dialogue_is_what_the_processor_makes_of_it(cpu_family):
    check_dialogue(cpu_family)


@pytest.mark.parametrize("name", EXPECTED)
def test_published_templates_take_dialogues_and_video(shared, tmp_path, name, clip, monkeypatch):
    folder = shutil.copytree(shared / "configs" / name, tmp_path / name, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    if name.startswith("Qwen2.5"):  # this copy lacks the merges, which are Qwen2-VL's
        shutil.copyfile(shared / "configs" / "Qwen2-VL-2B-Instruct-AWQ" / "merges.txt", folder / "merges.txt")
    model = on_meta(folder)
    check_dialogue(model)
    if model.hf_model.config.model_type in WITH_VIDEO:
        check_video(model, clip, monkeypatch)


def test_video_runs_through_hooks_caches_and_generation_as_in_the_bare_model(family, clip, monkeypatch):
    if family.hf_model.config.model_type not in WITH_VIDEO:
        with pytest.raises(InputError, match="takes no video"):
            family.prepare("What moves?", video=clip)
        return
    check_video(family, clip, monkeypatch)
    inputs, seen = family.prepare("What moves?", video=clip), []
    family.image_memo.clear()
    at, decoder = family.positions(inputs), family.hf_model.get_decoder()

    def halve(_, args, kwargs):
        seen.append(embeds := kwargs["inputs_embeds"])
        return args, kwargs | {"inputs_embeds": torch.where(at.image[..., None].to(embeds.device), embeds / 2, embeds)}

    def halve_embeddings(x, hook):
        x[:, : family.cfg.d_model] /= 2

    with decoder.register_forward_pre_hook(halve, with_kwargs=True):
        halved = family.hf_model(**inputs).logits
    close(family.run_with_hooks("What moves?", video=clip, fwd_hooks=[("hook_image_embed", halve_embeddings)]), halved)
    logits, cache = family.run_with_cache([turn("user", {"type": "video", "video": clip}, "What moves?")])
    close(logits, family.hf_model(**inputs).logits)
    assert len(family.image_memo) > 0
    close(cache["hook_image_embed"][:, : family.cfg.d_model], seen[0][at.image.to(seen[0].device)])
    new = family.hf_model.generate(**inputs, max_new_tokens=2, do_sample=False)[0, inputs.shape[1] :]
    reply, cache = family.generate_with_cache("What moves?", video=clip, max_new_tokens=2)
    assert reply == family.tokenizer.decode(new, skip_special_tokens=True).strip()
    assert cache.masks["image"].sum() == at.image.sum()
    close(family(inputs["input_ids"], video=clip), logits)
    beams = {"num_beams": 2, "max_new_tokens": 2, "return_dict_in_generate": True}
    both = family.prepare(["What moves?", "And?"], video=clip)
    assert torch.equal(family.generate(both, **beams).sequences, family.hf_model.generate(**both, **beams).sequences)


@pytest.mark.parametrize("cpu_family", WITH_VIDEO, indirect=True)
def test_a_frames_tokens_are_those_that_its_pixels_change(cpu_family):
    frames = [picture(n, (48, 32)) for n in range(4)]
    videos = frames, [*frames[:2], picture(9, (48, 32)), frames[3]]
    before, after = (cpu_family.run_with_cache("?", video=each, stop_at_layer=0)[0] for each in videos)
    at = cpu_family.positions("?", video=frames)
    assert torch.equal(at.image_number(0, frame=2), (before != after).any(-1))
    assert torch.equal(at.image_number(0, frame=-2), at.image_number(0, frame=2))
    left, right = at.under((0, 0, 1, 32)), at.under((47, 0, 48, 32))
    assert left.sum() == right.sum() and (left & at.image_number(0, frame=0)).any() and not (left & right).any()
    with pytest.raises(InputError, match="sees 4 frames"):
        at.image_number(0, frame=4)


@pytest.mark.parametrize("cpu_family", WITH_VIDEO, indirect=True)
def test_images_and_videos_are_numbered_in_the_order_of_their_tokens(cpu_family, clip):
    batch = [[turn("user", "Nothing")], [turn("user", {"type": "video", "video": clip}, image(SECOND), "And?")]]
    if cpu_family.cfg.family == "SmolVLM2":
        with pytest.raises(InputError, match="images and video at once"):
            cpu_family.prepare(batch)
        return
    inputs = cpu_family.prepare(batch)
    at, alone = cpu_family.positions(inputs), cpu_family.positions("?", image=SECOND)
    assert [each.size for each in inputs.pictures[1]] == [(48, 32), SECOND.size]
    assert torch.equal(at.image_number(0) | at.image_number(1), at.image)
    close(at.boxes[at.image_number(1)].nan_to_num(), alone.boxes[alone.image].nan_to_num())
    close(cpu_family(inputs), cpu_family.hf_model(**inputs).logits)


def test_a_video_may_be_frames_of_any_kind_or_a_file_of_any_format(onevision, tmp_path):
    frames = [picture(n, (48, 32)) for n in range(4)]
    array, files = np.stack(frames), [tmp_path / f"{n}.png" for n in range(4)]
    for frame, file in zip(frames, files, strict=True):
        frame.save(file)
    expected = by_the_processor(onevision, [turn("user", {"type": "video", "video": frames}, "?")])
    for video in (frames, files, array, list(array), torch.tensor(array).permute(0, 3, 1, 2) / 255):
        assert_same(onevision.prepare("?", video=video), expected)
    assert onevision.prepare(["?", "!"], video=frames)["pixel_values_videos"].shape[:2] == (2, 4)
    assert onevision.prepare(["?", "!"], video=[None, frames])["pixel_values_videos"].shape[:2] == (1, 4)

    turned = [frame.transpose(Image.Transpose.ROTATE_270) for frame in frames]
    for file in (write_video(tmp_path / "a.mkv", frames), write_video(tmp_path / "phone.mp4", turned, rotation=90)):
        found = onevision.prepare("?", video=file)["pixel_values_videos"]
        assert (found - expected["pixel_values_videos"]).abs().mean() < 0.2
    for choice in ({"num_frames": 2}, {"fps": 1}):
        assert torch.equal(onevision.prepare("?", video={"path": file, **choice})["pixel_values_videos"], found[:, ::2])


def test_an_image_is_read_under_any_of_transformers_keys_and_turned_upright(model, tmp_path):
    exif, data, file = Image.Exif(), io.BytesIO(), tmp_path / "turned.png"
    exif[ExifTags.Base.Orientation] = 6
    FIRST.transpose(Image.Transpose.ROTATE_90).save(data, "PNG", exif=exif)
    file.write_bytes(data.getvalue())
    coded, expected = base64.b64encode(data.getvalue()).decode(), model.prepare("?", image=FIRST)
    sources = {"image": np.array(FIRST), "path": file, "url": str(file), "base64": coded}
    parts = [{"type": "image", key: source} for key, source in sources.items()]
    for part in [*parts, {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{coded}"}}]:
        messages = [turn("user", part, "?")]
        assert_same(inputs := model.prepare(messages), expected)
        assert messages[0]["content"][0] is part and len(part) == 2
        assert inputs.images == (file,) * ("path" in part or "url" in part)
    for messages in ([turn("user", {"type": "image"}, "?")], [{"role": "user", "content": "?"}]):
        assert_same(model.prepare(messages, image=file), expected)


def test_messages_follow_the_models_tiling_and_padding():
    check_dialogue(tiny.build("idefics3", tiling=False), do_image_splitting=False)
    check_dialogue(tiny.build("llava", pad=True), do_pad=True)


def test_one_conversation_gives_one_reply_and_a_list_of_them_a_list(model):
    messages = [turn("system", "Be brief."), turn("user", image(FIRST), "Is there a cat?")]
    reply = model.generate(messages, max_new_tokens=2)
    assert reply == model.generate("Is there a cat?", image=FIRST, system="Be brief.", max_new_tokens=2)
    assert model.generate([messages], max_new_tokens=2) == [reply]
    assert model.to_str_tokens([messages]) == [model.to_str_tokens(messages)]
    assert torch.equal(model.to_tokens(["a", "b"], system=["c", None])[0], model.to_tokens("a", system="c")[0])


@pytest.mark.parametrize(
    ("prompts", "options", "cause"),
    [
        ([turn("human", "?")], {}, "a 'role' among"),
        ([{"role": "user", "text": "?"}], {}, "no 'content'"),
        ([turn("system", "?")], {}, "role is 'user'"),
        ([turn("user", {"type": "audio", "audio": "a.wav"})], {}, "list of parts"),
        ([turn("user", {"type": "image"}, "?")], {}, "1 empty places for images, and image= holds 0"),
        ([turn("user", image(FIRST), "?")], {"image": FIRST}, "0 empty places"),
        ([turn("user", image("https://example.invalid/a.png"))], {}, "fetches no URL"),
        ([turn("user", image([FIRST, SECOND]))], {}, "holds one image"),
        ([turn("user", "<video>?")], {}, "adds itself"),
        ([turn("system", image(FIRST)), turn("user", "?")], {}, "place for 0 of the 1 images"),
        ([turn("user", "?"), turn("system", "Late"), turn("user", "!")], {}, "drop a system text"),
        ([turn("system", "a"), turn("user", "?")], {"system": "b"}, "one system text"),
        ("<s>USER: ? ASSISTANT:", {"system": "b"}, "no place for a system text"),
        (torch.tensor([3, 4]), {"system": "b"}, "tokens already"),
        ("?", {"video": "missing.mp4"}, "does not exist"),
        ("?", {"video": __file__}, "cannot be read"),
        ("?", {"video": "https://example.invalid/a.mp4"}, "fetches no URL"),
        ("?", {"video": FIRST}, "a video is a file"),
        ("?", {"video": []}, "one or more frames"),
        ("?", {"video": [FIRST, SECOND]}, "one size"),
        ("?", {"video": {"video": [FIRST], "num_frames": 2}}, "cannot choose"),
        ("?", {"video": [picture(0, (1000, 1000))] * 601}, "over the limit of 600,000,000"),
        ("?", {"video": [FIRST] * 260}, "over this model's limit.*fewer frames"),
        (["?", "!"], {"video": [[FIRST] * 2, [FIRST] * 3]}, "of one length"),
    ],
)
def test_what_cannot_be_shown_to_the_model_is_refused(onevision, prompts, options, cause):
    with pytest.raises(InputError, match=cause):
        onevision.prepare(prompts, **options)


def test_a_model_with_no_roles_takes_one_turn_and_a_reply(tmp_path):
    write_checkpoint(tmp_path, chat=False)
    model, messages = HookedLVLM.from_pretrained(tmp_path, device="cpu"), [turn("user", image(FIRST), "A dog?")]
    inputs = model.prepare([*messages, turn("assistant", "Yes")])
    assert_same(inputs, model.prepare(messages, reply="Yes"))
    assert words(model, inputs["input_ids"], model.positions(inputs).word("dog") | model.positions(inputs).reply) == [
        "dog Yes"
    ]
    with pytest.raises(InputError, match="no roles"):
        model.prepare(messages, system="Be brief.")


def test_a_template_that_refuses_a_system_text_still_takes_the_rest(onevision):
    processor = copy.copy(onevision.processor)
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    processor.chat_template = refusal + processor.chat_template
    model = HookedLVLM(onevision.hf_model, processor)
    assert model.positions(dialogue()[1:]).word("dog").any()
    with pytest.raises(InputError, match="refuses these messages: No system role"):
        model.prepare(dialogue())
