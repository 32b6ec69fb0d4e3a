"""`check_model` on a device."""

import tiny

from ictlens import HookedLVLM, check_model
from ictlens.workflows.checking.forecast import forecast


def test_only_the_known_answers_fail_on_random_weights(placement):
    built = tiny.build("qwen2_5_vl")
    model = tiny.place(HookedLVLM(built.hf_model.bfloat16(), built.processor), placement)
    assert [(each.name, "neither yes nor no" in each.detail) for each in check_model(model).failures] == [
        ("answers", True)
    ]


def test_the_forecast_runs(twin):
    assert min(forecast(twin).values()) > 0
