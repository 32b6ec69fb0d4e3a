"""The time to write a caption of a fixed length (the paper's Table 2)."""

import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from ictlens.core.answers import Task
from ictlens.core.progress import track
from ictlens.engine.prefix import PrefixPath
from ictlens.engine.scene import Scene
from ictlens.methods.method import Method
from ictlens.tasks.chair import DESCRIBE


def measure_latency(
    path: PrefixPath,
    methods: Sequence[Method],
    images: Sequence[Path],
    lengths: Sequence[int],
    *,
    progress: bool,
) -> Mapping[str, list[float]]:
    """Each method's median milliseconds per length, from reading the photo to its last token, run alone."""
    path.vocabulary.ends = frozenset()  # so that every reply has the full length

    def timed(method: Method, image: Path, length: int) -> float:
        start = time.perf_counter()
        method.decoders[0](Scene(path, image, seed=0), [DESCRIBE], [method.shift], Task(length))
        return 1000 * (time.perf_counter() - start)

    for method in methods:  # warm up
        timed(method, images[0], 2)
    runs = [
        {(method.name, length): timed(method, image, length) for length in lengths for method in methods}
        for image in track(images, "Timing", show=progress)
    ]
    return {
        method.name: [statistics.median(run[method.name, length] for run in runs) for length in lengths]
        for method in methods
    }
