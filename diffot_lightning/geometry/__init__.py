"""Distances, random walks and the costs built from them. Nothing here knows of plans."""

from diffot_lightning.geometry.costs import Cost, DiffusionCost, EuclideanCost, diffusion_cost

__all__ = ["Cost", "DiffusionCost", "EuclideanCost", "diffusion_cost"]
