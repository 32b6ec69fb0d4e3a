"""Sampling, VCD and OPERA against slow references."""

import copy
import math

import oracle
import pytest
import tiny
import torch
from conftest import picture
from opera_reference import opera
from oracle import random_shift

from ictlens import OPERA, VCD, HookedLVLM, Question, Stepwise, noised_inputs
from ictlens.core.answers import Task
from ictlens.core.files import seed_from
from ictlens.core.images import pixel_digest
from ictlens.engine.decoder import Request
from ictlens.engine.scene import Scene

pytestmark = pytest.mark.few_families

PROMPTS = ["Describe the image.", "Is there a cat?"]


@pytest.fixture
def file(photo, tmp_path):
    photo.save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def replies(decoder, model, file, length, shifts=(None,), prompts=PROMPTS):
    answers = decoder(Scene(model.shared_prefix(), file, seed=0), prompts, shifts, Task(length))
    return {key: answer.text for key, answer in answers.items()}


def eager(model):
    twin = copy.deepcopy(model.hf_model)
    twin.set_attn_implementation("eager")
    return HookedLVLM(twin, model.processor)


def slow_vcd(model, prompt, photo, shift, pick, length):
    clean, noised = oracle.inputs_for(model, prompt, photo), dict(noised_inputs(model, prompt, image=photo, step=500))

    def choose(tokens):
        z, z_noised = (oracle.next_logits(model, inputs, tokens, shift) for inputs in (clean, noised))
        scores = 2 * z - z_noised
        scores[z.softmax(0) < 0.1 * z.softmax(0).max()] = -math.inf
        return pick(scores)

    return oracle.decode(model, choose, length)


def test_vcd_equals_two_passes_per_token(family, photo, file):
    shifts = [None, random_shift(family, 0), random_shift(family, 1, "all")]
    found = replies(Stepwise(vcd=VCD()), family, file, 5, shifts)
    for (which, index), text in found.items():
        assert text == slow_vcd(family, PROMPTS[index], photo, shifts[which], torch.argmax, 5)
    sides = (oracle.inputs_for(family, PROMPTS[1], photo), dict(noised_inputs(family, PROMPTS[1], image=photo)))
    z, z_noised = (oracle.next_logits(family, inputs) for inputs in sides)
    answer = Stepwise(vcd=VCD())(Scene(family.shared_prefix(), file, seed=0), PROMPTS, [None], Question.task)[0, 1]
    assert answer.margin == pytest.approx(oracle.margin(family, 2 * z - z_noised), abs=1e-4)
    assert answer.margin != pytest.approx(oracle.margin(family, z), abs=1e-3)


def test_greedy_vcd_with_alpha_zero_is_plain_decoding(family, file):
    plain = replies(Stepwise(), family, file, 12)
    assert replies(Stepwise(vcd=VCD(alpha=0)), family, file, 12) == plain
    assert plain[0, 0] == family.generate(PROMPTS[0], image=file, max_new_tokens=12)


def test_sampling_equals_a_loop_with_the_same_seed_whatever_else_is_asked(photo, file):
    model = tiny.build("llava")
    inputs = oracle.inputs_for(model, PROMPTS[1], photo)

    def sampler():
        generator = torch.Generator().manual_seed(seed_from(pixel_digest(photo), PROMPTS[1], 7))
        return lambda scores: torch.multinomial(scores.softmax(0), 1, generator=generator)

    pick = sampler()
    expected = oracle.decode(model, lambda tokens: pick(oracle.next_logits(model, inputs, tokens)), 10)
    assert replies(Stepwise(7), model, file, 10)[0, 1] == expected
    assert replies(Stepwise(7), model, file, 10, prompts=PROMPTS[1:])[0, 0] == expected
    assert replies(Stepwise(8), model, file, 10)[0, 1] != expected
    assert replies(Stepwise(7, VCD()), model, file, 10)[0, 1] == slow_vcd(model, PROMPTS[1], photo, None, sampler(), 10)


def test_opera_equals_the_reference_in_every_family(family, photo, file):
    shift, options = random_shift(family, 2), {"beams": 2, "candidates": 2, "penalty": 4.0}
    expected, _ = opera(eager(family), oracle.inputs_for(family, PROMPTS[0], photo), 13, shift, **options)
    assert replies(OPERA(**options), family, file, 13, [None, shift])[1, 0] == expected


def with_attention_sinks(seed):
    """Its last layer favours some tokens whatever the query, which is what OPERA calls over-trust."""
    hf_model, processor = tiny.randomise(*tiny.llava(attention_bias=True), seed)
    with torch.no_grad():
        queries = hf_model.get_decoder().layers[-1].self_attn.q_proj
        queries.weight.mul_(0.2)
        queries.bias.view(4, 8)[:, 3] = 5  # the slowest rotary frequency
    return HookedLVLM(hf_model, processor)


@pytest.mark.parametrize("seed", [12, 55, 91])
def test_opera_equals_the_reference_where_rollbacks_fire(photo, file, seed):
    model, options = with_attention_sinks(seed), {"beams": 3, "candidates": 3, "threshold": 2, "scale": 40.0}
    expected, rollbacks = opera(eager(model), oracle.inputs_for(model, PROMPTS[0], photo), 22, **options)
    assert len(rollbacks) > len(set(rollbacks)) > 0  # some step is returned to twice
    assert replies(OPERA(**options), model, file, 22)[0, 0] == expected
    assert replies(OPERA(**options | {"threshold": math.inf}), model, file, 22)[0, 0] != expected


@pytest.mark.parametrize("ending", [0.0, 1.5, 3.0])
def test_opera_without_penalty_or_rollback_is_beam_search(file, ending):
    model = tiny.build("llava")
    with torch.no_grad():  # so that some beams end early
        model.W_U[:, 2] = ending * model.W_U[:, 50]
    plain = OPERA(beams=3, candidates=model.cfg.d_vocab, penalty=0, threshold=math.inf, count_prompt=False)
    for (_, index), text in replies(plain, model, file, 14).items():
        assert text == model.generate(PROMPTS[index], image=file, max_new_tokens=14, num_beams=3)


def test_opera_counts_the_prompt_in_a_replys_length_and_so_ends_sooner(photo, file):
    model, options = tiny.build("llava"), {"beams": 3, "candidates": 3}
    with torch.no_grad():
        model.W_U[:, 2] = 2 * model.W_U[:, 50]
    found, longer = (replies(OPERA(**options, count_prompt=count), model, file, 10) for count in (True, False))
    for index, prompt in enumerate(PROMPTS):
        assert found[0, index] == opera(eager(model), oracle.inputs_for(model, prompt, photo), 10, **options)[0]
    assert sum(map(len, found.values())) < sum(map(len, longer.values()))


@pytest.mark.parametrize("vcd", [None, VCD()])
def test_photos_decoded_together_get_the_replies_that_each_gets_alone(family, vcd):
    path, decoder, task = family.shared_prefix(), Stepwise(vcd=vcd), Task(max_new_tokens=12)
    shift = random_shift(family, 0, scale=3)
    prompts = ["Describe the image.", "What is it?"]
    requests = [
        Request(Scene(path, picture(seed, size), seed=0), prompts[: 1 + seed % 2], [None, shift, 1 * shift])
        for seed, size in enumerate([(60, 44), (40, 56), (48, 48)])
    ]
    together, alone = decoder.together(requests, task), [decoder(*request, task) for request in requests]
    texts = [[{key: answer.text for key, answer in each.items()} for each in way] for way in (together, alone)]
    assert texts[0] == texts[1] and len({each[0, 0] for each in texts[0]} | {texts[0][0][1, 0]}) > 1
