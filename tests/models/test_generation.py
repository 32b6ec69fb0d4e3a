"""The options of `generate` and `generate_with_cache`."""

import oracle
import pytest
import tiny
import torch
from oracle import close
from transformers import GenerationConfig

from ictlens import InputError

PROMPT, LONGER = "Is there a cat?", "Is there a dog in the image? Please answer yes or no."
Z, PATTERN = "blocks.1.attn.hook_z", "blocks.0.attn.hook_pattern"


@pytest.fixture
def model():
    return tiny.build("llava")


def seeded(work, *arguments, **options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return work(*arguments, **options)


def bare(model, prompt=PROMPT, **options):
    inputs = oracle.inputs_for(model, prompt, None)
    return seeded(model.hf_model.generate, **inputs, **options)[0, inputs["input_ids"].shape[1] :].tolist()


@pytest.mark.parametrize("cache", ["static", "dynamic"])
@pytest.mark.parametrize(
    ("kind", "shown"), [("llava", True), ("gemma3", True), ("gemma3", False), ("llava_next", True)]
)
def test_patterns_are_eager_attentions_whatever_the_kv_cache_and_its_window(kind, shown, cache, photo):
    model, photo = tiny.build(kind), photo if shown else None
    options = {"max_new_tokens": 14, "min_new_tokens": 14, "cache_implementation": cache}
    _, found = model.generate_with_cache(PROMPT, image=photo, names_filter=PATTERN, **options)
    model.hf_model.set_attn_implementation("eager")
    inputs = oracle.inputs_for(model, PROMPT, photo)
    reply = found.input_ids[0, inputs["input_ids"].shape[1] :].tolist()
    close(found[PATTERN], oracle.run(model, inputs, reply, output_attentions=True)[0].attentions[0])


@pytest.mark.parametrize("settings", [{"num_beams": 3}, {"do_sample": True, "temperature": 5.0}], ids=str)
def test_a_checkpoints_config_never_turns_on_beams_or_sampling(model, settings):
    expected = bare(model, max_new_tokens=6)
    whole = model.run_with_cache(oracle.extended(oracle.inputs_for(model, PROMPT, None), expected[:-1]))[1]
    vars(model.hf_model.generation_config).update(settings, return_dict_in_generate=True)
    reply, cache = model.generate_with_cache(PROMPT, max_new_tokens=6, names_filter=Z)
    assert reply == model.generate(PROMPT, max_new_tokens=6) == oracle.text(model, expected)
    close(cache[Z], whole[Z])


@pytest.mark.parametrize(
    "settings", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}, {"guidance_scale": 3}], ids=str
)
def test_a_cache_of_passes_that_belong_to_no_reply_is_refused(model, settings):
    for options in (settings, {"generation_config": GenerationConfig(**settings)}):
        with pytest.raises(InputError, match="cannot be joined"):
            model.generate_with_cache(PROMPT, **options)


def test_so_is_one_whose_first_tokens_are_not_run(model):
    earlier = model.generate(PROMPT, max_new_tokens=2, return_dict_in_generate=True)
    with pytest.raises(InputError, match="past_key_values"):
        model.generate_with_cache(earlier.sequences, past_key_values=earlier.past_key_values)


def test_so_is_one_that_the_checkpoints_config_asks_for(model):
    model.hf_model.generation_config.guidance_scale = 3
    with pytest.raises(InputError, match=r"guidance_scale.*generation_config"):
        model.generate_with_cache(PROMPT)


@pytest.mark.parametrize("settings", [{"do_sample": True, "temperature": 5.0}, {"num_beams": 4}], ids=str)
def test_what_the_caller_sets_holds_as_an_option_or_in_a_config(model, settings):
    expected, config = bare(model, max_new_tokens=6, **settings), GenerationConfig(max_new_tokens=6, **settings)
    assert expected != bare(model, max_new_tokens=6)
    before = config.to_dict()
    for options in ({"max_new_tokens": 6, **settings}, {"generation_config": config}):
        assert seeded(model.generate, PROMPT, **options) == oracle.text(model, expected)
    assert config.to_dict() == before


def test_a_temperature_turns_sampling_on_unless_it_is_zero_or_the_caller_says_not_to(model):
    sampled, greedy = (bare(model, max_new_tokens=6, **each) for each in ({"do_sample": True, "temperature": 5.0}, {}))
    for options, expected in (
        ({"temperature": 5.0}, sampled),
        ({"temperature": 0}, greedy),
        ({"temperature": 5.0, "do_sample": False}, greedy),
    ):
        assert seeded(model.generate, PROMPT, max_new_tokens=6, **options) == oracle.text(model, expected)


def test_a_reply_has_64_tokens_at_most_unless_the_caller_says_otherwise(model):
    model.hf_model.generation_config.update(max_new_tokens=3, suppress_tokens=[2])
    length = model.to_tokens(PROMPT).shape[1]
    for options, expected in (({}, 64), ({"max_new_tokens": 5}, 5), ({"max_length": length + 7}, 7)):
        assert model.generate(PROMPT, return_dict_in_generate=True, **options).sequences.shape[1] == length + expected


def test_return_dict_gives_transformers_own_output(model, photo):
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_scores": True}
    expected = model.hf_model.generate(**oracle.inputs_for(model, PROMPT, photo), **options)
    with_cache = model.generate_with_cache(PROMPT, image=photo, **options)[0]
    for found in (model.generate(PROMPT, image=photo, **options), with_cache):
        assert torch.equal(found.sequences, expected.sequences)
        close(found.scores, expected.scores)


def test_text_that_has_the_template_does_not_get_it_again(family, photo):
    text, ids = family.prompter.chat(PROMPT, 0), oracle.inputs_for(family, PROMPT, None)["input_ids"]
    assert torch.equal(family.to_tokens(text), ids)
    assert torch.equal(family.to_tokens([text, PROMPT]), ids.expand(2, -1))
    with pytest.raises(InputError, match="bare question"):
        family.to_tokens(text, image=photo)


def test_a_real_token_with_the_pad_tokens_id_is_not_masked(model):
    prompts = ["What is <pad> for?", LONGER]
    _, cache = model.generate_with_cache(prompts, max_new_tokens=3, sequence_bias=[[[1], 99.0]], pad_token_id=1)
    assert (cache.input_ids[:, -2:] == 1).all()
    assert torch.equal(
        cache.attention_mask, torch.nn.functional.pad(model.prepare(prompts).attention_mask, (0, 2), value=1)
    )


@pytest.mark.parametrize("how", ["eos_token_id", "stopping_criteria"])
def test_a_row_that_has_ended_is_masked_as_if_it_had_run_alone(model, how):
    short, long = (bare(model, prompt, max_new_tokens=6) for prompt in (PROMPT, LONGER))
    stop = short[2]
    assert stop not in (*short[:2], *long)
    options = {how: stop if how == "eos_token_id" else [lambda ids, scores, **_: ids[:, -1] == stop]}
    _, cache = model.generate_with_cache([PROMPT, LONGER], max_new_tokens=6, **options)
    assert [row[mask].tolist() for row, mask in zip(cache.input_ids, cache.masks["reply"], strict=True)] == [
        short[:2],
        long[:5],
    ]


def test_stop_strings_need_no_tokenizer(model):
    tokens = bare(model, max_new_tokens=8, suppress_tokens=list(range(100, len(model.tokenizer))))
    options = {"stop_strings": model.to_string(tokens[:3]), "suppress_tokens": list(range(100, len(model.tokenizer)))}
    assert model.generate(PROMPT, max_new_tokens=8, **options) == oracle.text(model, tokens[:3])


def test_the_cache_knows_the_reply_to_a_prompt_with_no_template(model):
    inputs = model.tokenizer("Describe a cat", return_tensors="pt")
    _, cache = model.generate_with_cache(inputs, max_new_tokens=4, min_new_tokens=4)
    assert cache.masks["reply"][0].tolist() == [False] * inputs["input_ids"].shape[1] + [True] * 3


def test_each_of_several_samples_has_its_own_row_in_the_cache(model, photo):
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "temperature": 5.0, "num_return_sequences": 2}
    replies, cache = seeded(model.generate_with_cache, [PROMPT, LONGER], image=photo, **options)
    assert len(set(replies)) == 4
    close(cache[Z][:, -3:], model.run_with_cache(cache.input_ids, image=photo)[1][Z][:, -3:])
