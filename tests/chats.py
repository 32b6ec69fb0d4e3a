"""Messages and videos to test with, and what a processor makes of them by itself."""

import copy
import warnings

import av
import torch
from conftest import picture
from transformers.video_utils import load_video

FIRST, SECOND = picture(1), picture(2, (40, 56))


def text(words):
    return {"type": "text", "text": words}


def image(source):
    return {"type": "image", "image": source}


def turn(role, *parts):
    return {"role": role, "content": [text(part) if isinstance(part, str) else part for part in parts]}


def dialogue():
    return [
        turn("system", "Be brief about a kite."),
        turn("user", image(FIRST), "Is there a dog?"),
        turn("assistant", "No dog"),
        turn("user", image(SECOND), "Is a Dog in this one?"),
    ]


def write_video(path, frames, rate=2, rotation=0, codec="libx264"):
    with av.open(path, "w") as file:
        stream = file.add_stream(codec, rate=rate, width=frames[0].width, height=frames[0].height, pix_fmt="yuv420p")
        stream.set_display_rotation(rotation)
        for frame in [*map(av.VideoFrame.from_image, frames), None]:
            file.mux(stream.encode(frame))
    return str(path)


def by_the_processor(model, messages, begun=False, **options):
    ending = {"continue_final_message" if begun else "add_generation_prompt": True}
    return model.processor.apply_chat_template(
        copy.deepcopy(messages),
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=options,
        **ending,
    )


def by_the_processor_with_pyav(model, messages, monkeypatch):
    """transformers would decode the file with torchcodec, which is not installed."""

    def fetch(self, files, sample_indices_fn=None):
        return list(zip(*(load_video(file, sample_indices_fn=sample_indices_fn) for file in files), strict=True))

    monkeypatch.setattr(type(model.processor.video_processor), "fetch_videos", fetch)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # its own use of PyAV
        return by_the_processor(model, messages)


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert torch.equal(found[name].cpu(), torch.as_tensor(value).cpu()), name
