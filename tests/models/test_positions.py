"""Which tokens are the image, the question, the prompt's last and the reply."""

import shutil

import pytest
import tiny
import torch
from conftest import picture
from hypothesis import given, settings
from hypothesis import strategies as st
from test_real_configs import EXPECTED, on_meta

from ictlens import HookedLVLM, InputError

SHORT, LONG = "Is there a cat?", "Is there a dog in the image? Please answer yes or no."
Z, SCORES = "blocks.1.attn.hook_z", "blocks.1.attn.hook_attn_scores"
MASKS = ("image", "question", "last", "reply", "response", "real")
TURNS = (
    "<s>{% for m in messages %}{{ m.role | upper }}: {% for part in m.content %}"
    "{% if part.type == 'image' %}<image>\n{% else %}{{ part.text }}{% endif %}{% endfor %} {% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture(scope="module")
def model():
    hf_model, processor = tiny.randomise(*tiny.llava())
    processor.chat_template = TURNS
    return HookedLVLM(hf_model, processor)


def words(model, ids, mask):
    return [model.to_string(row[where]).strip() for row, where in zip(ids, mask, strict=True)]


def stacked(positions):
    return torch.stack([getattr(positions, name) for name in MASKS])


def seen_by_hooks(model, work, name=Z):
    """For each pass, the masks of its own tokens and of all so far, each [mask, batch, pos]."""
    passes = []
    with model.hooks([(name, lambda x, hook: passes.append((stacked(hook.positions), stacked(hook.key_positions))))]):
        work()
    return passes


def conversation(*turns):
    roles = ("user", "assistant")
    messages = [{"role": roles[n % 2], "content": [{"type": "text", "text": text}]} for n, text in enumerate(turns)]
    messages[0]["content"].insert(0, {"type": "image"})
    return messages


def test_every_family_finds_its_question_and_reply(family, photo):
    inputs = family.prepare([SHORT, LONG], image=[photo, None], reply=["Yes a cat", "No"])
    ids, at = inputs["input_ids"], family.positions(inputs)
    assert words(family, ids, at.question) == [SHORT, LONG]
    assert words(family, ids, at.reply) == ["Yes a cat", "No"]
    assert torch.equal(at.image, ids == family.hf_model.config.image_token_id)
    assert torch.equal(at.last.long().argmax(1) + 1, at.reply.long().argmax(1))
    assert torch.equal(stacked(family.positions(ids)), stacked(at))


@pytest.mark.parametrize("side", ["left", "right"])
def test_masks_of_a_padded_batch_are_the_ones_worked_out_by_hand(model, photo, side):
    texts = ["<s>USER: <image>\n cat dog ASSISTANT: Yes cat", "<s>USER: cup ASSISTANT:"]
    inputs = model.processor(text=texts, images=[photo], padding=True, padding_side=side, return_tensors="pt")
    at, real = model.positions(inputs), inputs["attention_mask"].bool()
    letters = {"i": at.image, "q": at.question, "l": at.last, "r": at.reply}
    rows = [
        "".join(next((key for key, mask in letters.items() if mask[row, pos]), ".") for pos in range(real.shape[1]))
        for row in range(2)
    ]
    assert [row.strip(".") for row in rows] == ["i" * 16 + ".qq.lrr", "q.l"]
    assert torch.equal(at.real, real) and not stacked(at)[:, ~real].any()
    assert torch.equal(at.response, at.last | at.reply)
    for work in (lambda: model(inputs), lambda: model.hf_model(**inputs)):
        ((own, keys),) = seen_by_hooks(model, work)
        assert torch.equal(own, stacked(at)) and torch.equal(keys, own)


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(*[st.text("ab ?:é猫\n", min_size=1, max_size=8).map(lambda t: f"x{t}y")] * 2), min_size=1, max_size=3
    )
)
def test_any_question_and_reply_are_found_again(model, rows):
    questions, replies = map(list, zip(*rows, strict=True))
    inputs = model.prepare(questions, reply=replies)
    for at in (model.positions(inputs), model.positions(inputs["input_ids"])):
        assert words(model, inputs["input_ids"], at.question) == questions
        assert words(model, inputs["input_ids"], at.reply) == replies


def test_of_several_turns_the_last_counts(model, photo):
    for turns, reply in (((SHORT, "Yes", LONG), ""), ((SHORT, "Yes", LONG, "No dog"), "No dog")):
        text = model.processor.apply_chat_template(conversation(*turns), add_generation_prompt=not reply)
        inputs = model.processor(text=text, images=photo, return_tensors="pt")
        at = model.positions(inputs)
        assert words(model, inputs["input_ids"], at.question) == [LONG]
        assert words(model, inputs["input_ids"], at.reply) == [reply]
        assert at.image.sum() == 16 and at.last.sum() == 1


def test_a_question_may_quote_the_template(model):
    question = "What is ASSISTANT: for?"
    inputs = model.prepare(question)
    at = model.positions(inputs)
    assert words(model, inputs["input_ids"], at.question) == [question]
    assert at.last[0, -1] and not at.reply.any() and not at.image.any()


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3}, {"use_cache": False}, {"cache_implementation": "static"}], ids=str
)
@pytest.mark.parametrize("bare", [False, True])
def test_each_generated_token_is_a_reply_whose_keys_include_the_prompts(model, photo, options, bare):
    inputs, options = model.prepare([SHORT, LONG], image=photo), {"max_new_tokens": 3, "min_new_tokens": 3, **options}
    expected = stacked(model.positions(inputs)).repeat_interleave(options.get("num_beams", 1), 1)
    step = torch.tensor([False, False, False, True, True, True]).view(6, 1, 1).expand(6, expected.shape[1], 1)
    work = (lambda: model.hf_model.generate(**inputs, **options)) if bare else lambda: model.generate(inputs, **options)
    passes = seen_by_hooks(model, work, SCORES)
    assert len(passes) == 3
    for number, (own, keys) in enumerate(passes):
        assert torch.equal(keys, expected)
        assert torch.equal(own, step if number and options.get("use_cache", True) else expected)
        expected = torch.cat([expected, step], 2)


def test_positions_that_cannot_be_known_are_refused(model):
    with pytest.raises(InputError, match="running hook"):
        _ = model.hook_dict[Z].positions
    embeds = model.hf_model.get_input_embeddings()(model.to_tokens(SHORT))
    with pytest.raises(InputError, match="not seen"):
        seen_by_hooks(model, lambda: model.hf_model(inputs_embeds=embeds))


@pytest.mark.parametrize("name", EXPECTED)
def test_published_templates_give_the_question_and_the_reply(shared, tmp_path, name):
    folder = shutil.copytree(shared / "configs" / name, tmp_path / name, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    if name.startswith("Qwen2.5"):  # this copy lacks the merges, which are Qwen2-VL's
        shutil.copyfile(shared / "configs" / "Qwen2-VL-2B-Instruct-AWQ" / "merges.txt", folder / "merges.txt")
    check_template(on_meta(folder))


def check_template(model):
    photo, questions, replies = picture(0), [SHORT, "图片里有猫吗?", LONG], ["Yes, a cat.", "有", "No"]
    inputs = model.prompter(questions, [photo, None, [photo, photo]], replies)
    ids, at = inputs["input_ids"], model.positions(inputs["input_ids"])
    assert words(model, ids, at.question) == questions
    assert words(model, ids, at.reply) == replies
    prompt = model.prompter(SHORT, photo)["input_ids"]
    assert torch.equal(ids[0, at.real[0] & ~at.reply[0]], prompt[0])
    assert model.positions(prompt).last[0, -1]
    assert torch.equal(model.prompter(model.prompter.chat(SHORT, 0))["input_ids"], model.prompter(SHORT)["input_ids"])
    for turns, reply in (((SHORT, "Yes", LONG), ""), ((SHORT, "Yes", LONG, "No dog"), "No dog")):
        text = model.processor.apply_chat_template(conversation(*turns), add_generation_prompt=not reply)
        ids = model.tokenizer(text, return_tensors="pt")["input_ids"]
        assert words(model, ids, model.positions(ids).question) == [LONG]
        assert words(model, ids, model.positions(ids).reply)[0].partition("<")[0].strip() == reply
