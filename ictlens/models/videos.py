"""Any video that a user brings, as the upright 8-bit RGB frames that a model's processor would choose."""

import mimetypes
import os
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import UInt8
from transformers.video_utils import VideoMetadata, default_sample_indices_fn
lazy import av

from ictlens.core.errors import InputError, first_line
from ictlens.models.sources import image_from, local, source_of

MAX_VIDEO_PIXELS = 600_000_000
"""In all the frames that are used. 64 frames of 4K fit."""

FEWER_FRAMES = 'take fewer frames, as in {"type": "video", "video": ..., "num_frames": 8}'

type VideoLike = Any
"""A file, a list of frames, an array or tensor of frames, or a message's part that holds one of those."""


class Clip(NamedTuple):
    """The frames that a model sees, and where in the video they stand."""

    frames: UInt8[np.ndarray, "frame height width 3"]
    metadata: VideoMetadata


def is_frames(value: Any) -> bool:
    """Whether a list holds the frames of one video, and not videos."""
    first = next(iter(value), None)
    if isinstance(first, str | os.PathLike):
        return (mimetypes.guess_file_type(first)[0] or "").startswith("image/")
    return not isinstance(first, list | tuple | Mapping | None) and getattr(first, "ndim", 0) < 4


def open_video(video: VideoLike, processor: Any, *, samples_files: bool) -> Clip:
    """A video's frames, sampled as its `num_frames` or `fps` say, or else as the video processor does.

    For frames that are given as such, `fps` is their own rate. `samples_files` says that the chat template samples a
    file even if the video processor by itself does not.
    """
    part = video if isinstance(video, Mapping) else {"video": video}
    source, count, fps = source_of(part, "video"), part.get("num_frames"), part.get("fps")
    if not (count is None or (isinstance(count, Integral) and int(count) > 0)):
        raise InputError(f"num_frames={count!r}; give a whole number of 1 or more")
    if not (fps is None or (isinstance(fps, Real) and float(fps) > 0)):
        raise InputError(f"fps={fps!r}; give a number above 0")
    is_file = isinstance(source, str | os.PathLike)
    sample: Callable[..., Any] = default_sample_indices_fn  # all frames
    if count or (fps and is_file):
        sample = partial(sample, num_frames=count, fps=fps)
    elif processor.do_sample_frames or (samples_files and is_file and processor.num_frames):
        sample = processor.sample_frames
    if is_file:
        return _from_file(local(source), sample)
    if not (isinstance(source, list | tuple) or getattr(source, "ndim", 0) == 4) or not len(source):
        raise InputError("a video is a file, a list of one or more frames, or an array of [frame, height, width, 3]")
    size = image_from(source[0]).size
    metadata = _sampled(len(source), fps, size, sample)
    frames = [image_from(source[index]) for index in metadata.frames_indices or ()]
    if other := {frame.size for frame in frames} - {size}:
        raise InputError(f"a video's frames must have one size, not {size} and {other.pop()}; resize them")
    return Clip(np.stack(frames), metadata)


def _sampled(total: int, fps: Any, size: tuple[int, int], sample: Callable[..., Any]) -> VideoMetadata:
    rate, (width, height) = float(fps) if fps else None, size
    metadata = VideoMetadata(total, rate, width, height, duration=total / rate if rate else None)
    try:
        metadata.frames_indices = chosen = [int(index) for index in sample(metadata=metadata)]
    except ValueError as error:
        raise InputError(f"cannot choose the video's frames: {first_line(error)}") from error
    if len(chosen) * width * height > MAX_VIDEO_PIXELS:
        raise InputError(
            f"{len(chosen):,} frames of {width} x {height} are over the limit of {MAX_VIDEO_PIXELS:,} pixels "
            f"for a video; {FEWER_FRAMES}"
        )
    return metadata


def _from_file(path: Any, sample: Callable[..., Any]) -> Clip:
    # A file may be a playlist, so FFmpeg is told to open files alone.
    opened = partial(av.open, str(Path(path).absolute()), container_options={"protocol_whitelist": "file"})
    try:
        with opened() as file:
            if not file.streams.video:
                raise InputError(f"{path} holds no video")
            stream = file.streams.video[0]
            # Many formats state no number of frames, and a trimmed file states too many.
            total = sum(packet.size > 0 and not packet.is_discard for packet in file.demux(stream))
            metadata = _sampled(
                total, stream.average_rate or stream.guessed_rate, (stream.cctx.width, stream.cctx.height), sample
            )
        chosen, frames = metadata.frames_indices or [], {}
        with opened() as file:
            for index, frame in zip(range(max(chosen, default=-1) + 1), file.decode(video=0), strict=False):
                if index in chosen:
                    pixels = frame.to_ndarray(format="rgb24", width=metadata.width, height=metadata.height)
                    frames[index] = np.rot90(pixels, round(frame.rotation / 90))  # phones store their videos unturned
    except FileNotFoundError:
        raise InputError(f"video {path} does not exist") from None
    except av.FFmpegError as error:
        raise InputError(f"video {path} cannot be read: {first_line(error)}") from error
    if not chosen or len(frames) < len(set(chosen)):
        raise InputError(f"video {path} cannot be read: frames are missing")
    return Clip(np.stack([frames[index] for index in chosen]), metadata)
