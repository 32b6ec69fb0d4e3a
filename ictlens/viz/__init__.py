"""Figures. Each function returns a plotly `Figure`; only those that take a model need one."""

from ictlens.viz.captions import marked_caption
from ictlens.viz.causal import effects
from ictlens.viz.comparisons import cka_heatmap, depth_curves, head_map, shift_map
from ictlens.viz.examples import top_examples
from ictlens.viz.heads import head_activations, head_heatmap
from ictlens.viz.lens import patch_lens
from ictlens.viz.photos import attention_on_image, noised_views, on_image
from ictlens.viz.scores import method_gains, mme_radar, sweep_curves
from ictlens.viz.tokens import image_attention, logit_lens
from ictlens.viz.words import word_on_image

__all__ = [
    "attention_on_image",
    "cka_heatmap",
    "depth_curves",
    "effects",
    "head_activations",
    "head_heatmap",
    "head_map",
    "image_attention",
    "logit_lens",
    "marked_caption",
    "method_gains",
    "mme_radar",
    "noised_views",
    "on_image",
    "patch_lens",
    "shift_map",
    "sweep_curves",
    "top_examples",
    "word_on_image",
]
