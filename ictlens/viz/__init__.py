"""Figures. Each function returns a plotly `Figure`, and needs no model."""

from ictlens.viz.heads import head_heatmap
from ictlens.viz.scores import mme_radar, sweep_curves

__all__ = ["head_heatmap", "mme_radar", "sweep_curves"]
