"""However a reply is run, a shift steers it alike."""

import oracle
import pytest
import tiny
import torch
from oracle import close, random_shift

from ictlens import InputError

PROMPT, LONGER = "Is there a cat?", "Is there a dog in the image? Please answer yes or no."
FOUR = {"max_new_tokens": 4, "suppress_tokens": [2], "output_logits": True, "return_dict_in_generate": True}


pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def model():
    return tiny.build("llava")


def stepwise(model, inputs, tokens, shift):
    """The bare model's steered logits before each of these tokens."""
    return oracle.run(model, inputs, tokens[:-1], shift)[0].logits[0, -len(tokens) :]


@pytest.mark.few_families
def test_generation_with_and_without_a_kv_cache_and_one_pass_give_the_bare_models_logits(family, photo):
    shift, inputs = random_shift(family, 0), oracle.inputs_for(family, PROMPT, photo)
    with family.hooks(shift.hooks()):
        runs = [family.generate(PROMPT, image=photo, use_cache=use, **FOUR) for use in (True, False)]
        runs.append(family.hf_model.generate(**inputs, use_cache=False, do_sample=False, **FOUR))
        tokens = runs[0].sequences[0, -4:].tolist()
        from_ids = family(runs[0].sequences[:, :-1], image=photo)[0, -4:]
        from_bare = family.hf_model(**oracle.extended(inputs, tokens[:-1])).logits[0, -4:]
        given = family.prepare(PROMPT, image=photo, reply="Yes a cat")
        from_text = family(given)[0, inputs["input_ids"].shape[1] - 1 : -1]
    expected = stepwise(family, inputs, tokens, shift)
    for found in (*(torch.cat(run.logits) for run in runs), from_ids, from_bare):
        close(found, expected)
    assert (expected - stepwise(family, inputs, tokens, None)).abs().amax(1).min() > 0.01
    reply = given["input_ids"][0, inputs["input_ids"].shape[1] :].tolist()
    assert oracle.text(family, reply) == "Yes a cat"
    close(from_text, stepwise(family, inputs, reply, shift))


@pytest.mark.few_families
def test_replies_of_different_lengths_in_one_batch_are_steered_as_they_are_alone(family, photo):
    shift, prompts, replies = random_shift(family, 1), [PROMPT, LONGER], ["No a dog in the image", "Yes"]
    batch = family.prepare(prompts, image=photo, reply=replies)
    logits, at = family.run_with_hooks(batch, fwd_hooks=shift.hooks()), family.positions(batch)
    for row, prompt in enumerate(prompts):
        tokens = batch["input_ids"][row, at.reply[row]].tolist()
        assert oracle.text(family, tokens) == replies[row]
        expected = stepwise(family, oracle.inputs_for(family, prompt, photo), tokens, shift)
        close(logits[row, at.response[row]][:-1], expected)


def test_generation_goes_on_steering_a_reply_that_was_begun(model, photo):
    shift, inputs = random_shift(model, 0), oracle.inputs_for(model, PROMPT, photo)
    with model.hooks(shift.hooks()):
        run = model.generate(model.prepare(PROMPT, image=photo, reply="Yes a"), **FOUR)
    tokens = run.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    close(torch.cat(run.logits), stepwise(model, inputs, tokens, shift)[2:])


def test_a_given_reply_is_steered_whole_even_if_it_holds_the_cue_or_the_prompt_lacks_it(model):
    shift = random_shift(model, 0)
    bare_text = dict(model.tokenizer("Describe a cat", return_tensors="pt"))
    templated = oracle.inputs_for(model, PROMPT, None)
    for prompt, inputs in ((PROMPT, templated), (templated, templated), (bare_text, bare_text)):
        given, length = model.prepare(prompt, reply="Yes ASSISTANT: No"), inputs["input_ids"].shape[1]
        found = model.run_with_hooks(given, fwd_hooks=shift.hooks())[0, length - 1 : -1]
        close(found, stepwise(model, inputs, given["input_ids"][0, length:].tolist(), shift))


def test_a_prompt_with_no_template_is_steered_alike_without_a_kv_cache(model):
    shift, inputs = random_shift(model, 0), dict(model.tokenizer("Describe a cat", return_tensors="pt"))
    with model.hooks(shift.hooks()):
        run = model.hf_model.generate(**inputs, use_cache=False, **FOUR)
    close(torch.cat(run.logits), stepwise(model, inputs, run.sequences[0, -4:].tolist(), shift))


def test_tokens_appended_to_prepared_inputs_are_a_reply(model, photo):
    shift, tokens, inputs = random_shift(model, 0), [40, 41, 42], model.prepare(PROMPT, image=photo)
    expected = stepwise(model, dict(inputs), [*tokens, 0], shift)
    inputs.update(oracle.extended(inputs, tokens))
    close(model.run_with_hooks(inputs, fwd_hooks=shift.hooks())[0, -4:], expected)


@pytest.mark.parametrize("steps", [[[40], [41], [42]], [[40, 41], [42]]])
def test_a_loop_of_ones_own_over_a_kv_cache_is_steered_alike(model, photo, steps):
    shift, inputs = random_shift(model, 0), oracle.inputs_for(model, PROMPT, photo)
    with model.hooks(shift.hooks()):
        output = model.hf_model(**inputs, use_cache=True)
        found = [output.logits[0, -1:]]
        for step in steps:
            output = model.hf_model(torch.tensor([step]), past_key_values=output.past_key_values)
            found.append(output.logits[0])
    close(torch.cat(found), stepwise(model, inputs, [40, 41, 42, 0], shift))


@pytest.mark.parametrize(
    "options", [{"cache_implementation": "static"}, {"prefill_chunk_size": 5}, {"prompt_lookup_num_tokens": 3}]
)
def test_other_ways_to_decode_are_steered_alike(model, photo, options):
    photo = None if "prompt_lookup_num_tokens" in options else photo  # transformers would look up image tokens
    shift, inputs = random_shift(model, 0), oracle.inputs_for(model, LONGER, photo)
    with model.hooks(shift.hooks()):
        run = model.generate(LONGER, image=photo, **FOUR, **options)
    close(torch.cat(run.logits), stepwise(model, inputs, run.sequences[0, -4:].tolist(), shift))


@pytest.mark.parametrize("bare", [False, True])
def test_a_pass_that_a_hook_starts_has_its_own_positions_and_leaves_the_outer_ones(model, bare):
    shift, given, side = random_shift(model, 0), model.prepare(PROMPT, reply="Yes a cat"), model.prepare(LONGER)
    expected, inner = [model.run_with_hooks(each, fwd_hooks=shift.hooks()) for each in (given, side)], []

    def run_aside(x, hook):
        with model.unscoped(), model.hooks(shift.hooks()):
            inner.append(model.hf_model(**side).logits if bare else model(side))

    outer = model.run_with_hooks(given, fwd_hooks=[("hook_embed", run_aside), *shift.hooks()])
    close([outer, *inner], expected)


@pytest.mark.parametrize(("reply", "cause"), [("a <image>", "cannot hold <image>"), (["Yes", "No"], "list of 1")])
def test_a_reply_that_does_not_fit_is_refused(model, photo, reply, cause):
    with pytest.raises(InputError, match=cause):
        model.prepare(PROMPT, image=photo, reply=reply)


def test_a_beams_score_is_that_of_its_steered_tokens(model, photo):
    shift, inputs = random_shift(model, 0), oracle.inputs_for(model, PROMPT, photo)
    with model.hooks(shift.hooks()):
        run = model.generate(PROMPT, image=photo, num_beams=3, num_return_sequences=3, output_scores=True, **FOUR)
    for tokens, score in zip(run.sequences[:, -4:], run.sequences_scores, strict=True):
        close(score, stepwise(model, inputs, tokens.tolist(), shift).log_softmax(-1)[range(4), tokens].mean())
