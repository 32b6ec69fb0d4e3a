"""Where the parts of a chat message say that their images and videos are."""

import base64
import binascii
import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from ictlens.core.errors import InputError
from ictlens.core.images import ImageLike, open_file, open_image

_BASE64 = re.compile(r"(?:data:image/[^,]*,|(?=.{64}))([A-Za-z0-9+/\s]+={0,2})\s*")


def source_of(part: Mapping[str, Any], kind: str) -> Any:
    """What a part holds under any of transformers' keys. None if it is only a place for an image or video."""
    keys = [key for key in (kind, "url", "path", "base64", "image_url") if part.get(key) is not None]
    if len(keys) > 1:
        raise InputError(f"a message's part has both {keys[0]!r} and {keys[1]!r}; give each {kind} a part of its own")
    source = part[keys[0]] if keys else None
    return source.get("url") if isinstance(source, Mapping) else source


def local(source: Any) -> Any:
    """The source, unless it is a URL."""
    if isinstance(source, str) and re.match(r"https?://", source):
        raise InputError(f"ictlens fetches no URL; download {source} and give the file's path")
    return source.removeprefix("file://") if isinstance(source, str) else source


def image_from(source: ImageLike) -> Image.Image:
    """What `open_image` gives, also for an image in base64 or a data URI."""
    if isinstance(source, str) and (data := _BASE64.fullmatch(source)) and not Path(source).exists():
        try:
            return open_file(io.BytesIO(base64.b64decode(data[1])), f"{source[:64]}... (read as base64)")
        except binascii.Error:
            raise InputError(f"image {source[:200]} is neither a file nor whole base64") from None
    return open_image(local(source))
