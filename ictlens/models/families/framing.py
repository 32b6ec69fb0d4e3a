"""What processors write around image tokens, by the name of the processor's class. Families may share one."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Framing:
    """Regular expressions over the text of a prompt's tokens."""

    words: bytes | None = None
    """The words that it adds, which are not the user's."""
    seam: bytes | None = None
    """All that stands between two runs of image tokens that belong to one image or video."""
    video_sign: bytes | None = None
    """What shows a video, if the processor then uses another chat template."""


_FAKE = rb"<fake_token_around_image>"
_VIEW = _FAKE + rb"(<row_\d+_col_\d+>|<global-img>)"
_FRAME, _INTRO = rb"Frame from \d+:\d+:", rb"You are provided the following series of [^\n]+ \[H:MM:SS\] video\."
_SMOL = Framing(
    words=rb"%b|%b(?=%b)|%b" % (_VIEW, _FRAME, _FAKE, _INTRO),
    seam=rb"(%b\n%b|\n*)%b" % (_FAKE, _FRAME, _VIEW),
    video_sign=_INTRO,
)
_CROPS, _SECONDS = rb"and here are some crops to help you see better", rb"<[\d.]+ seconds>"

FRAMINGS: dict[str, Framing] = {
    "Idefics3Processor": _SMOL,
    "SmolVLMProcessor": _SMOL,
    "Gemma3Processor": Framing(
        words=rb"Here is the original image(?=\s+<start_of_image>)|" + _CROPS,
        seam=rb"<end_of_image>\n\n (%b )?\n\n<start_of_image>" % _CROPS,
    ),
    "InternVLProcessor": Framing(words=rb"Frame\d+: (?=<img>)", seam=rb"</img>\nFrame(?!1:)\d+: <img>"),
    "Qwen3VLProcessor": Framing(words=_SECONDS, seam=rb"<\|vision_end\|>%b<\|vision_start\|>" % _SECONDS),
    "QwenVLProcessor": Framing(words=rb"Picture \d+: (?=<img>)"),
}
