"""SmolVLM2-256M-Video-Instruct with its real weights, on a short clip: `pytest -m real`."""

import loops
import pytest
import torch
from chats import assert_same, by_the_processor_with_pyav, turn, write_video
from oracle import close

from ictlens import HookedLVLM, knockout, log_prob, sample_photos
from ictlens.core.images import open_image

pytestmark = pytest.mark.real


@torch.no_grad()
def test_a_clip_runs_as_in_the_bare_model(tmp_path, monkeypatch, device):
    model = HookedLVLM.from_pretrained("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", device=device, dtype="float32")
    frames = [open_image(sample_photos()[name].image).resize((320, 240)) for name in ("chelsea", "coffee")]
    clip = write_video(tmp_path / "clip.mp4", frames, rate=1)
    messages = [turn("user", {"type": "video", "path": clip}, "What animal is in the first frame?")]
    assert_same(model.prepare(messages), inputs := by_the_processor_with_pyav(model, messages, monkeypatch))
    inputs = inputs.to(device)
    first, second = (inputs["input_ids"][0] == model.processor.image_token_id).nonzero().view(2, 64)
    decoder, seen = model.hf_model.get_decoder(), {}

    def blank_plainly(_, args, kwargs):
        seen["embeds"] = kwargs["inputs_embeds"]
        return args, kwargs | {"inputs_embeds": kwargs["inputs_embeds"].index_fill(1, second, 0)}

    def blank(features, hook):
        return features.masked_fill(hook.positions.image_number(0, frame=1)[hook.positions.image][:, None], 0)

    with (
        decoder.register_forward_pre_hook(blank_plainly, with_kwargs=True),
        decoder.layers[16].self_attn.o_proj.register_forward_pre_hook(lambda _, args: seen.update(z=args[0])),
    ):
        expected = model.hf_model(**inputs).logits
    with model.hooks([("hook_image_embed", blank)]):
        logits, cache = model.run_with_cache(messages)
    close(logits, expected)
    close(cache["z", 16].flatten(2), seen["z"])
    close(cache["hook_image_embed"][:64], seen["embeds"][0, first])

    at = model.positions(messages)
    assert model.to_string(inputs["input_ids"][at.question]) == "What animal is in the first frame?"
    assert model.to_string(inputs["input_ids"][at.word("frame")]) == " frame"
    assert "cat" in model.generate(messages, max_new_tokens=12).lower()

    said = model.prepare(messages, reply="A cat")
    at, bare = model.positions(said), {"input_ids": said["input_ids"]}
    words = decoder.embed_tokens(said["input_ids"][:, -2:])

    def unblanked(_, args, kwargs):  # the bare tower's features from above, so that it need not run again
        return args, kwargs | {"inputs_embeds": torch.cat([seen["embeds"], words], 1)}

    cuts = (loops.cut(model, layer, at.image_number(0, frame=0), ~at.image) for layer in range(30))
    before, after = (
        loops.logits(model, bare, decoder.register_forward_pre_hook(unblanked, with_kwargs=True), *hooks)[0, -2]
        for hooks in ((), cuts)
    )
    frames = {frame: at.image_number(0, frame=frame) for frame in (0, 1)}
    found = knockout(model, said, source=frames, target=~at.image, window=None, metric=log_prob(model, "cat")).values
    close(found[0], (after.log_softmax(-1) - before.log_softmax(-1))[said[0, -1]], 1e-3)
    assert found[0] < -1 and found[0] < found[1]  # the word rests on the frame that shows the cat
