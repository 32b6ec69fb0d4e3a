"""Response profiles: what they keep, and how large they get."""

from dataclasses import replace

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ictlens import ICT, InputError
from ictlens.core.photo_ids import ImageId
from ictlens.methods.ict import profiles
from ictlens.methods.ict.profiles import Profiles, room


def named(count):
    return tuple(ImageId(f"{number}.jpg", f"{number:064x}") for number in range(count))


def grams(responses):
    return torch.einsum("p...d,q...d->...pq", responses, responses)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(2, 40), st.integers(1, 5), st.integers(1, 8), st.sampled_from([1e-6, 1, 1e6]))
def test_eight_bits_an_axis_keep_lengths_and_angles_at_any_scale(n_photos, n_heads, d_head, scale):
    responses = torch.randn(n_photos, n_heads, d_head, generator=torch.Generator().manual_seed(0)) + 2
    kept = Profiles.of_layer(scale * responses, named(n_photos), [8] * d_head).values()[:, 0] / scale
    torch.testing.assert_close(grams(kept), grams(responses), atol=0.25, rtol=0)


def test_few_bits_go_to_the_axes_that_vary_most_and_a_dead_head_stays_zero():
    generator = torch.Generator().manual_seed(0)
    responses = torch.randn(301, 3, 32, generator=generator) * 0.01
    responses[..., [20, 7]] = torch.randn(301, 3, 2, generator=generator) * torch.tensor([3, 1])
    responses[:, 2] = 0
    kept = Profiles.of_layer(responses, named(301), [4, 3]).values()[:, 0]
    for axis, channel in enumerate((20, 7)):
        assert torch.corrcoef(torch.stack([kept[:, 0, axis], responses[:, 0, channel]]))[0, 1].abs() > 0.97
    assert kept[:, 2].abs().max() < 1e-20


@pytest.mark.parametrize(
    ("n_photos", "shape", "all_kept"),
    [
        (1500, (40, 40, 128), True),
        (186, (32, 15, 64), True),
        (12_000, (40, 40, 128), True),
        (20_000, (80, 64, 128), False),
    ],
)
def test_they_add_at_most_5_mb_to_a_file(ict, tmp_path, n_photos, shape, all_kept):
    n_kept, bits = room(n_photos, *shape)
    assert (n_kept == n_photos) == all_kept and (all_kept or bits == (1,))
    responses = torch.randn(n_kept, shape[1], len(bits), generator=torch.Generator().manual_seed(0))
    large = Profiles.joined([Profiles.of_layer(responses, named(n_kept), bits)] * shape[0])
    sizes = []
    for each in (None, large):
        levels = {name: replace(getattr(ict, name), profiles=each) for name in ("image", "object")}
        replace(ict, **levels, origin=replace(ict.origin, fit_images=named(n_photos))).save(tmp_path / "fit")
        sizes.append((tmp_path / "fit").stat().st_size)
    assert 2 * large.codes.nbytes < sizes[1] - sizes[0] <= 5_000_000


def test_a_fit_with_too_little_room_keeps_its_first_photos(model, photos, monkeypatch):
    monkeypatch.setattr(profiles, "MOST_BYTES", 120)
    fit = ICT.fit(model, photos[:8], holdout=0, progress=False)
    assert fit.object.profiles.photos == fit.origin.fit_images[:3]
    assert fit.object.profiles.values().shape == (3, 3, 4, 1)


@pytest.mark.parametrize("part", ["photos", "bits", "codes", "step"])
def test_damaged_profiles_are_refused(ict, tmp_path, part):
    ict.save(file := tmp_path / "fit")
    with safetensors.safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    tensors = safetensors.torch.load(file.read_bytes())
    tensors[f"object.profiles.{part}"] = tensors[f"object.profiles.{part}"][1:]
    file.write_bytes(safetensors.torch.save(tensors, metadata))
    with pytest.raises(InputError, match="damaged"):
        ICT.load(file)
