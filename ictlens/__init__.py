"""TransformerLens-style hooks for vision-language models, with ICT steering and honest evaluation."""

# Names load on first use, so that scoring a file or asking for help does not wait for torch.
from ictlens.core.errors import InputError
from ictlens.core.version import __version__
lazy import ictlens.viz as viz
lazy from ictlens.analysis.causal.ablation import ablate
lazy from ictlens.analysis.causal.heads import causal_effects
lazy from ictlens.analysis.causal.knockout import knockout
lazy from ictlens.analysis.causal.metrics import log_prob, logit_diff
lazy from ictlens.analysis.causal.patching import patch
lazy from ictlens.analysis.causal.paths import path_patch
lazy from ictlens.analysis.collected import Collected
lazy from ictlens.analysis.collecting import collect
lazy from ictlens.analysis.contrast import mean_shift
lazy from ictlens.analysis.effects import HeadEffects
lazy from ictlens.analysis.pointing import Pointing, pointing_heads
lazy from ictlens.analysis.probes import ProbeScores, train_probes
lazy from ictlens.analysis.results import Effects
lazy from ictlens.analysis.top_examples import TopExamples, rank_examples
lazy from ictlens.core.answers import Task
lazy from ictlens.core.heads import Head
lazy from ictlens.core.interventions import FwdHooks
lazy from ictlens.core.provenance import Provenance
lazy from ictlens.core.shift import Shift
lazy from ictlens.data.boxes import CocoBoxes
lazy from ictlens.data.coco import load_coco
lazy from ictlens.data.detectors.loading import load_detector
lazy from ictlens.data.photos import Photo
lazy from ictlens.data.samples import sample_photos
lazy from ictlens.engine.example import Example
lazy from ictlens.engine.noise import noised_inputs
lazy from ictlens.engine.reply import Check, Claim
lazy from ictlens.engine.rules import LogitRule, SidePass
lazy from ictlens.engine.stepwise import Stepwise
lazy from ictlens.evaluation.ask import Answers, ask
lazy from ictlens.evaluation.attention import word_attention
lazy from ictlens.evaluation.comparison import Comparison, compare
lazy from ictlens.evaluation.evaluate import evaluate
lazy from ictlens.evaluation.memory import MemoryPlan
lazy from ictlens.evaluation.results import Results
lazy from ictlens.evaluation.similarity import Similarity, Twin
lazy from ictlens.evaluation.sweep import sweep
lazy from ictlens.methods.ict.fit import ICT
lazy from ictlens.methods.ict.levels import Level
lazy from ictlens.methods.ict.recipe import Recipe
lazy from ictlens.methods.ict.transfer import head_outputs, transfer
lazy from ictlens.methods.look_again.pointer import Look
lazy from ictlens.methods.method import Method
lazy from ictlens.methods.opera import OPERA
lazy from ictlens.methods.pai import pai
lazy from ictlens.methods.plus.objects import Said
lazy from ictlens.methods.plus.readout import Plus
lazy from ictlens.methods.registry import register
lazy from ictlens.methods.vcd import VCD
lazy from ictlens.methods.vista import vista
lazy from ictlens.models.hooked import HookedLVLM
lazy from ictlens.models.names import anywhere
lazy from ictlens.models.points import LivePoint
lazy from ictlens.models.positions import Positions
lazy from ictlens.tasks.answer_files import score_files
lazy from ictlens.tasks.base import Item, Scorer
lazy from ictlens.tasks.chair import load_chair, score_captions
lazy from ictlens.tasks.choice import load_choices, load_mmmu
lazy from ictlens.tasks.metric import Metric
lazy from ictlens.tasks.mme import load_mme
lazy from ictlens.tasks.open_ended import load_open
lazy from ictlens.tasks.pope import load_pope
lazy from ictlens.tasks.sampling import build_questions
lazy from ictlens.tasks.yesno import Question
lazy from ictlens.viz.comparison_page import write_comparison
lazy from ictlens.viz.explorer import explore
lazy from ictlens.viz.report import write_report
lazy from ictlens.workflows.checking.checkup import Checkup, check_model

__all__ = [
    "ICT",
    "OPERA",
    "VCD",
    "Answers",
    "Check",
    "Checkup",
    "Claim",
    "CocoBoxes",
    "Collected",
    "Comparison",
    "Effects",
    "Example",
    "FwdHooks",
    "Head",
    "HeadEffects",
    "HookedLVLM",
    "InputError",
    "Item",
    "Level",
    "LivePoint",
    "LogitRule",
    "Look",
    "MemoryPlan",
    "Method",
    "Metric",
    "Photo",
    "Plus",
    "Pointing",
    "Positions",
    "ProbeScores",
    "Provenance",
    "Question",
    "Recipe",
    "Results",
    "Said",
    "Scorer",
    "Shift",
    "SidePass",
    "Similarity",
    "Stepwise",
    "Task",
    "TopExamples",
    "Twin",
    "__version__",
    "ablate",
    "anywhere",
    "ask",
    "build_questions",
    "causal_effects",
    "check_model",
    "collect",
    "compare",
    "evaluate",
    "explore",
    "head_outputs",
    "knockout",
    "load_chair",
    "load_choices",
    "load_coco",
    "load_detector",
    "load_mme",
    "load_mmmu",
    "load_open",
    "load_pope",
    "log_prob",
    "logit_diff",
    "mean_shift",
    "noised_inputs",
    "pai",
    "patch",
    "path_patch",
    "pointing_heads",
    "rank_examples",
    "register",
    "sample_photos",
    "score_captions",
    "score_files",
    "sweep",
    "train_probes",
    "transfer",
    "vista",
    "viz",
    "word_attention",
    "write_comparison",
    "write_report",
]
