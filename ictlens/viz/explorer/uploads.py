"""Photos from a page. They come in pieces, since Jupyter drops a message of more than 10 MB."""

import base64
import io
from dataclasses import dataclass, field

from PIL import Image

from ictlens.core.errors import InputError
from ictlens.core.images import open_file

MAX_BYTES = 100 * 2**20


@dataclass(frozen=True)
class Upload:
    """An image file as it was sent. It stays compressed, so that many phone photos do not fill the memory."""

    name: str
    data: bytes = field(repr=False)

    def open(self) -> Image.Image:
        return open_file(io.BytesIO(self.data), self.name)


class Uploads:
    """The file that each page is in the middle of sending."""

    def __init__(self) -> None:
        self._begun: dict[str, bytearray] = {}

    def add(self, page: str, *, name: str, size: int, start: int, data: str) -> Upload | None:
        """Take one piece, in base64. With the last, the photo comes back."""
        so_far = self._begun.pop(page, bytearray())
        del so_far[start:]
        if size > MAX_BYTES:
            raise InputError(f"{name} is over the limit of {MAX_BYTES >> 20} MB for an upload")
        if len(so_far) != start:
            raise InputError(f"a part of {name} was lost on its way; upload it again")
        so_far += base64.b64decode(data)
        if len(so_far) < size:
            self._begun[page] = so_far
            return None
        photo = Upload(name, bytes(so_far))
        photo.open()
        return photo
