"""The explorer's model, with the photos that it has encoded."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from ictlens.core.corruption import NOISE_STEPS
from ictlens.core.images import ImageLike, as_boxes
from ictlens.core.provenance import Provenance
from ictlens.engine.scene import Scene
from ictlens.evaluation.preparing import provenances, steered_path
from ictlens.methods.choosing import Fit, judge
from ictlens.methods.method import Method
from ictlens.models.hooked import HookedLVLM
from ictlens.models.inputs import Prompter
from ictlens.viz.explorer.parts import Reading

_KEPT_TOKENS = 2048  # of all scenes together, whose keys and values stay on the model's device
_KEPT_BYTES = 2**28  # of their pixels
_KEPT_RESULTS = 16


class Live:
    """Only the session's worker may use it."""

    def __init__(self, model: HookedLVLM, fit: Fit | None, methods: Sequence[Method], *, transfer: bool) -> None:
        self.given, self.judge = model, judge(fit, transfer=transfer)
        path, own = steered_path(model, methods, fit, transfer=transfer)[0], _switches(model.prompter)
        wanted = (item for each in provenances(methods, fit) for item in each.switches.items())
        self.rewrapped = any(own.get(name, value) != value for name, value in wanted)
        """Whether `model` is a second wrapper of the given one, which says outright how photos are prepared."""
        # Transferred hooks act on the model as it is, so then the explorer must show that.
        self.switches = own if transfer else _switches(path.prompter)
        self.model = HookedLVLM(model.hf_model, model.processor, **self.switches) if self.rewrapped else model
        self.path = self.model.shared_prefix() if self.rewrapped else path
        self._weights = self.path.host.provenance
        self._checked: object = None
        self._scenes: dict[Hashable, Scene] = {}
        self._results: dict[Hashable, Any] = {}

    def require_same_weights(self, request: object = None) -> None:
        """Refuse weights that have changed since the photos here were encoded. They are read once for a `request`."""
        if request is None or request is not self._checked:
            self._weights.require(Provenance(self.model.id), "this explorer", remedy="call explore again")
            self._checked = request

    def scene(self, name: str, image: Callable[[], ImageLike], noised: Sequence[int] | None = None) -> Scene:
        """A photo, perhaps with noise on a box. Those that were used last stay encoded."""
        if (scene := self._scenes.pop((name, noised), None)) is None:
            self.require_same_weights()
            scene = Scene(self.path, image(), seed=0)
            if noised:
                scene.inputs = scene.noiser(as_boxes([noised]), NOISE_STEPS - 1)
        self._scenes[name, noised] = scene
        while len(self._scenes) > 2 and self._is_full():
            del self._scenes[next(iter(self._scenes))]
        return scene

    def _is_full(self) -> bool:
        tokens, size = map(
            sum, zip(*((len(each.is_image), each.nbytes) for each in self._scenes.values()), strict=True)
        )
        return tokens > _KEPT_TOKENS or size > _KEPT_BYTES

    def kept[T](self, key: Hashable, work: Callable[[], T], now: Reading) -> T:
        """What `work` gives, or gave for this key not long ago. A newer request ends it before any layer."""
        if key not in self._results:
            self.path.require_no_hooks()
            self.require_same_weights(now.request)
            with self._before_each_layer(now.progress):
                self._results[key] = work()
        self._results[key] = result = self._results.pop(key)
        for oldest in list(self._results)[:-_KEPT_RESULTS]:
            del self._results[oldest]
        return result

    @contextmanager
    def _before_each_layer(self, checkpoint: Callable[[], None]) -> Iterator[None]:
        thread = threading.current_thread()

        def hook(*_: Any) -> None:
            if threading.current_thread() is thread:
                checkpoint()

        with self.model.run.lock, ExitStack() as stack:
            for layer in self.model.parts.decoder.layers:
                stack.enter_context(layer.register_forward_pre_hook(hook))
            yield


def _switches(prompter: Prompter) -> dict[str, Any]:
    """The arguments of `HookedLVLM` that prepare photos as this does."""
    settings = prompter.image_settings if prompter.family.any_size else {}
    return Provenance(preprocessing=prompter.preprocessing | settings).switches
