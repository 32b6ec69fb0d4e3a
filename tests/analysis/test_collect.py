"""`collect` against `run_with_cache`, and its folder."""

import copy

import oracle
import pytest
import safetensors.torch
import tiny
import torch
from PIL import Image
from scoring import INSTRUCTION, contents

from ictlens import ICT, Collected, InputError, collect
from ictlens.analysis import collecting

Z = "blocks.1.attn.hook_z"


def gathered(*arguments, **options):
    return collect(*arguments, progress=False, **options)


def compare(model, photos, at):
    texts = [("What is it", 0, "a cat"), ("Is there a dog?", 0, "No"), ("Describe", 1, "a cup in a boat")]
    rows = [(text, photos[photo].image, reply) for text, photo, reply in texts]
    rows += [("A cat", None, "Yes")] * (at != "image")
    axes = (1, None) if at == "image" else (1,)
    names = [name for name, point in model.hook_dict.items() if point.pos_dim in axes and "blocks.0" not in name]
    names = [name for name in names if not name.startswith("vision.")]
    names = names[:-1] if at == "last" else names  # with no logits, the prompts share their prefix
    found, expected, source = gathered(model, rows, names, at=at), {name: [] for name in names}, []
    for number, (text, image, reply) in enumerate(rows):
        inputs = model.prepare(text, image=image, reply=reply)
        cache, mask = model.run_with_cache(inputs, names_filter=names)[1], getattr(model.positions(inputs), at)
        source += [number] * int(mask.sum())
        for name in names:
            expected[name].append(cache[name] if name == "hook_image_embed" else cache[name][mask])
    assert found.source.tolist() == source
    oracle.close(dict(found), {name: torch.cat(each) for name, each in expected.items()})


@pytest.mark.parametrize("at", ["last", "image"])
@pytest.mark.few_families
def test_every_hook_point_equals_run_with_cache_in_every_family(family, photos, at):
    compare(family, photos, at)


@pytest.mark.parametrize("at", ["question", "reply"])
def test_every_hook_point_equals_run_with_cache_at_a_span_of_text(model, photos, at):
    compare(model, photos, at)


def test_questions_dicts_and_opened_images_are_rows(model, questions):
    text, file = questions[0].text + INSTRUCTION, questions[0].image
    logits = model(text, image=file)[0, -1].detach()
    with Image.open(file) as image:
        for row in (questions[0], {"prompt": text, "image": str(file)}, (text, image)):
            found = gathered(model, [row], [Z, "hook_unembed"])
            oracle.close(found["hook_unembed"][0], logits)
            assert found["z", -2] is found[Z] and [photo.name for photo in found.provenance.photos] == [file.name]


def test_a_folder_is_memory_mapped_and_any_reader_of_safetensors_opens_it(model, questions, tmp_path):
    found, file = gathered(model, questions[:4], Z, out=tmp_path), tmp_path / f"{Z}.safetensors"
    assert torch.equal(safetensors.torch.load(file.read_bytes())[Z], gathered(model, questions[:4], Z)[Z])
    assert found[Z].untyped_storage().nbytes() == file.stat().st_size
    found[Z].zero_()
    assert Collected.load(tmp_path)[Z].any()


def test_an_interrupted_run_does_only_the_rest(model, questions, tmp_path, monkeypatch):
    gathered(model, questions, Z, out=tmp_path / "whole")
    units, read = [], collecting._read

    def interrupted(*arguments):
        units.append(1)
        if len(units) == 4:
            raise KeyboardInterrupt
        return read(*arguments)

    monkeypatch.setattr(collecting, "_read", interrupted)
    with pytest.raises(KeyboardInterrupt):
        gathered(model, questions, Z, out=tmp_path / "broken")
    with pytest.raises(InputError, match="did not finish"):
        Collected.load(tmp_path / "broken")
    gathered(model, questions, Z, out=tmp_path / "broken")
    assert len(units) == 1 + len({each.image for each in questions})
    file = tmp_path / "broken" / f"{Z}.safetensors"
    file.write_bytes(file.read_bytes()[:-5])
    gathered(model, questions, Z, out=tmp_path / "broken")
    whole, broken = ({path.name: data for path, data in contents(tmp_path / n).items()} for n in ("whole", "broken"))
    assert broken == whole


@pytest.mark.parametrize("change", ["model", "rows", "names", "at", "prompt"])
def test_a_folder_refuses_another_run_and_stays_as_it_was(model, questions, tmp_path, change):
    options = {"model": model, "rows": questions[:2], "names": Z, "out": tmp_path}
    gathered(**options)
    before = contents(tmp_path)
    other = {
        "model": tiny.build("llava"),
        "rows": questions[2:4],
        "names": "hook_embed",
        "at": "image",
        "prompt": "none",
    }
    with pytest.raises(InputError, match="an earlier run"):
        gathered(**options | {change: other[change]})
    assert contents(tmp_path) == before


def test_a_folder_refuses_an_edited_torch_hook(model, questions, tmp_path):
    def scaled(factor):
        return model.parts.decoder.layers[0].mlp.register_forward_hook(lambda _, args, x: x * factor)

    with scaled(2):
        first = gathered(model, questions[:2], Z, out=tmp_path)
        assert torch.equal(gathered(model, questions[:2], Z, out=tmp_path)[Z], first[Z])
    with scaled(2.1), pytest.raises(InputError, match="a torch hook has changed"):
        gathered(model, questions[:2], Z, out=tmp_path)


@pytest.mark.parametrize("name", ["activations.jsonl", f"{Z}.safetensors", "source.safetensors"])
def test_a_foreign_file_is_never_replaced(model, questions, tmp_path, name):
    (tmp_path / name).write_bytes(safetensors.torch.save({"mine": torch.ones(2)}))
    before = contents(tmp_path)
    with pytest.raises(InputError, match=name):
        gathered(model, questions[:2], Z, out=tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("rows", "name", "at", "cause"),
    [
        ([], Z, "last", "no rows"),
        (["A"], "blocks.0.attn.hook_pattern", "last", "column per token"),
        (["A"], "hook_image_embed", "last", "at='image'"),
        (["A"], Z, "reply", "has no reply"),
        ([3], Z, "last", "row 0 is not"),
        (["A", ""], Z, "question", "row 1 has no question"),
    ],
)
def test_what_cannot_be_collected_says_why(model, rows, name, at, cause):
    with pytest.raises(InputError, match=cause):
        gathered(model, rows, name, at=at)


def test_a_float32_fit_whose_head_outputs_pass_float16s_range(model, photos, tmp_path):
    loud, factor = copy.deepcopy(model), 2.0**20
    attention = loud.parts.decoder.layers[2].self_attn
    attention.v_proj.weight.data *= factor
    attention.o_proj.weight.data /= factor
    ICT.fit(loud, photos[:6], progress=False).save(tmp_path / "fit.safetensors")
    found, expected = ICT.load(tmp_path / "fit.safetensors").image, ICT.fit(model, photos[:6], progress=False).image
    assert found.trusted.isfinite().all() and found.trusted.max() > 65504
    oracle.close(found.shift[2] / factor, expected.shift[2], 1e-2)
