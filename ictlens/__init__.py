"""TransformerLens-style hooks for vision-language models, with ICT steering and honest evaluation."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ictlens.errors import InputError
from ictlens.version import __version__

if TYPE_CHECKING:
    from ictlens import viz
    from ictlens.analysis.probes import train_probes
    from ictlens.analysis.shifts import mean_shift
    from ictlens.benchmarks.answers import score_files
    from ictlens.benchmarks.coco import load_coco
    from ictlens.benchmarks.pope import load_pope
    from ictlens.benchmarks.questions import build_questions
    from ictlens.evaluation.runner import evaluate
    from ictlens.heads import Head
    from ictlens.ict import ICT
    from ictlens.interventions import Shift
    from ictlens.models.hooked import HookedLVLM
    from ictlens.pairs.noise import noised_inputs
    from ictlens.samples import Photo, Question

# Names load on first use, so that scoring a file or asking for help does not wait for torch.
_HOMES = {
    "Head": "heads",
    "HookedLVLM": "models.hooked",
    "ICT": "ict",
    "Photo": "samples",
    "Question": "samples",
    "Shift": "interventions",
    "build_questions": "benchmarks.questions",
    "evaluate": "evaluation.runner",
    "load_coco": "benchmarks.coco",
    "load_pope": "benchmarks.pope",
    "mean_shift": "analysis.shifts",
    "noised_inputs": "pairs.noise",
    "score_files": "benchmarks.answers",
    "train_probes": "analysis.probes",
}

__all__ = [
    "ICT",
    "Head",
    "HookedLVLM",
    "InputError",
    "Photo",
    "Question",
    "Shift",
    "__version__",
    "build_questions",
    "evaluate",
    "load_coco",
    "load_pope",
    "mean_shift",
    "noised_inputs",
    "score_files",
    "train_probes",
    "viz",
]


def __getattr__(name: str) -> Any:
    if name == "viz":
        return import_module("ictlens.viz")
    if name not in _HOMES:
        raise AttributeError(f"module 'ictlens' has no attribute {name!r}")
    return getattr(import_module(f"ictlens.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
