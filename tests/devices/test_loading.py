"""Where models, detectors and probes land, and that they give the CPU's results there."""

import pytest
import simulated
import torch
from accelerate import dispatch_model, infer_auto_device_map
from accelerate.utils import compute_module_sizes
from data.test_detectors import as_lists, detr, dino, flat  # noqa: F401
from oracle import close
from qwen_vl_reference import write_checkpoint

from ictlens import ICT, HookedLVLM, load_detector, train_probes

PROMPT = "Is there a cat in the image?"


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"device": "sim:1"}, marks=pytest.mark.simulated), {"device": "cpu"}]
)
def test_a_model_loads_on_the_accelerator_unless_told_otherwise(model, model_folder, photo, options, device):
    loaded = HookedLVLM.from_pretrained(model_folder, **options)
    assert {str(weight.device) for weight in loaded.hf_model.parameters()} == {options.get("device", f"{device}:0")}
    close(loaded(PROMPT, image=photo), model(PROMPT, image=photo))


@pytest.mark.simulated
@pytest.mark.parametrize("n_devices", [2, 4, 6, 8])
def test_the_original_qwen_vl_runs_however_many_devices_share_it(tmp_path, photo, n_devices):
    write_checkpoint(tmp_path)
    model = HookedLVLM.from_pretrained(tmp_path, device="cpu")
    expected, bare = model(PROMPT, image=photo), model.hf_model
    room = compute_module_sizes(bare)[""] // n_devices
    memory = dict.fromkeys(range(n_devices), 2 * room) | {"cpu": 2**40}
    places = infer_auto_device_map(bare, memory, no_split_module_classes=list(bare._no_split_modules))
    assert not [name for name in places if name.startswith("model.visual.")]
    # Modules take turns on the two devices, so that every border is one between devices.
    dispatch_model(bare, {name: f"sim:{index % 2}" for index, name in enumerate(places)}, skip_keys="past_key_values")
    close(HookedLVLM(bare, model.processor)(PROMPT, image=photo), expected)


@pytest.mark.parametrize("kind", ["detr", "dino"])
def test_a_detector_finds_the_cpus_boxes(kind, request, photos, device):
    folder, asked = request.getfixturevalue(kind), ([photos[0].image], [["cat", "dog", "cup"]])
    (expected,) = load_detector(folder, threshold=0.1, device="cpu").detect(*asked)
    detector = load_detector(folder, threshold=0.1)
    (found,) = detector.detect(*asked)
    assert detector._model.device.type == device and expected and flat(found) == as_lists(expected)


@pytest.mark.simulated
def test_a_fit_puts_its_detector_on_the_models_device(model_folder, detr, photos, monkeypatch):  # noqa: F811
    def stop(detector, *_):
        raise InterruptedError(detector._model.device)

    monkeypatch.setattr("ictlens.data.detectors.pretrained.ModelDetector.detect", stop)
    for device in ("cpu", "sim:1"):
        with pytest.raises(InterruptedError, match=device):
            ICT.fit(HookedLVLM.from_pretrained(model_folder, device=device), photos, detector=str(detr), progress=False)


def test_probes_on_large_activations_need_no_float64_on_the_device(monkeypatch, device):
    monkeypatch.setattr(simulated.Backend, "float64", False)
    trusted, untrusted = torch.randn(2, 60, 2, 3, 16, generator=torch.Generator().manual_seed(0)) * 100 + 1e5
    trusted[:, 1, 2, :4] += 2000
    found = train_probes(trusted.to(device), untrusted.to(device))
    assert found.accuracy[1, 2] == 1
    assert torch.equal(found.accuracy, train_probes(trusted, untrusted).accuracy)
