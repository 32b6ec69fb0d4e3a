"""The simulated devices refuse what CUDA and MPS refuse, and count what is slow there."""

import pytest
import simulated
import torch

pytestmark = pytest.mark.simulated


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: x + x.to("sim:1"),
        lambda x: x + x[0].to("sim:1"),
        lambda x: torch.cat([x, x.cpu()]),
        lambda x: x.index_select(0, torch.tensor([0])),
        lambda x: x.cpu()[x > 0],
        lambda x: x.to("sim:1")[x > 0],
        lambda x: torch.tensor(1.0).add_(x[0]),
    ],
)
def test_devices_do_not_mix(mistake):
    with pytest.raises(RuntimeError, match="same device"):
        mistake(torch.ones(3, device="sim"))


def test_cpu_scalars_and_indices_are_taken():
    x = torch.arange(3, device="sim:1")
    assert (x * torch.tensor(2))[torch.tensor([2, 0])].tolist() == [4, 0]


def test_numpy_and_cpu_generators_are_refused():
    with pytest.raises(TypeError, match="numpy"):
        torch.ones(3, device="sim").numpy()
    with pytest.raises(RuntimeError, match="generator"):
        torch.randn(3, device="sim", generator=torch.Generator())


def test_float64_can_be_refused(monkeypatch):
    assert torch.ones(3, device="sim").double().dtype == torch.float64
    monkeypatch.setattr(simulated.Backend, "float64", False)
    with pytest.raises(TypeError, match="float64"):
        torch.ones(3, device="sim").double()


def test_copies_and_waits_are_counted():
    with simulated.counted() as counts:
        x = torch.ones(3).to("sim:0").to("sim:1") * 2
        x.cpu(), x.sum().item()
    assert counts == {"copies": 3, "waits": 2}
