"""The control for a method that spends more on the image: the model's own tiling, at no less cost."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from ictlens.core.answers import Answer, Task
from ictlens.core.errors import InputError
from ictlens.engine.decoder import Replies, Request, Together
from ictlens.engine.stepwise import Stepwise
from ictlens.methods.method import Method
from ictlens.methods.registry import register
lazy from ictlens.engine.prefix import PrefixPath
lazy from ictlens.engine.scene import Scene, prepared

_MOST_TILES = 16
_VIEWS: WeakKeyDictionary[Scene, dict[Tiled, int]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Tiled(Together):
    """Greedy decoding, with each photo cut into the smallest grid that gives at least `views` views."""

    views: int

    replaces_photo = True

    def __post_init__(self) -> None:
        if not (isinstance(self.views, int) and 2 <= self.views <= _MOST_TILES):
            raise InputError(f"tiled takes encodes from 2 to {_MOST_TILES}, not {self.views!r}")

    def together(self, requests: Sequence[Request], task: Task) -> list[Replies]:
        path = requests[0].scene.path
        if not path.prompter.family.tiling:
            raise InputError(f"tiled is for models whose tiling can be turned on; {path.prompter.family.name}'s cannot")
        tiled = prepared(path, self._tiled, [request.scene for request in requests])
        for request, scene in zip(requests, tiled, strict=True):
            _VIEWS.setdefault(request.scene, {})[self] = len(scene.views)
        return Stepwise().together([each._replace(scene=s) for each, s in zip(requests, tiled, strict=True)], task)

    def encodes(self, scene: Scene, answers: Collection[Answer]) -> int:
        return _VIEWS[scene][self]

    def _tiled(self, scene: Scene) -> Scene:
        """If no grid is large enough, as for a square photo in Gemma 3, the largest."""
        for tiles in range(2, self.views + 1):
            finer = Scene(scene.path.preparing(tiling=True, tiles=tiles), scene.image, seed=scene.seed)
            if len(finer.views) >= self.views:
                break
        return finer


def has_tiles_to_add(path: PrefixPath) -> bool:
    """Whether the model can tile its images, and does not do so already."""
    return path.prompter.preprocessing.get("tiling") is False


@register("tiled")
def tiled(encodes: int = 3) -> Method:
    """The model's own tiling, with a yes-bias that `evaluate` cross-fits."""
    return Method("tiled", decoders=(Tiled(encodes),), details={"own_bias": True}, control=True)
