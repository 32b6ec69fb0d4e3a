"""`look-again`: ask once more, about the part of the photo that a few heads point to."""
