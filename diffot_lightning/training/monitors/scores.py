"""Scores of a model on the target that need no labels. Higher is better for each."""

import torch
from sklearn.metrics import adjusted_mutual_info_score
from torch import Tensor

from diffot_lightning.training.monitors.clusters import clustered, narrowed


def nuclear_norm(probabilities: Tensor) -> float:
    """The batch nuclear norm (Cui et al., 2020): 1 for sure predictions spread over all classes."""
    rows, classes = probabilities.shape
    return float(torch.linalg.svdvals(probabilities).sum() / (rows * min(rows, classes)) ** 0.5)


def class_ami(features: Tensor, probabilities: Tensor) -> float:
    """ClassAMI (Musgrave et al., 2022): how well predictions agree with clusters of features."""
    clusters = clustered(narrowed(features.cpu().numpy()), min(probabilities.shape), 0).labels_
    predicted = probabilities.argmax(1).cpu()
    # One class and one cluster agree perfectly, and say nothing.
    return float(adjusted_mutual_info_score(predicted, clusters)) if predicted.diff().any() else 0.0


def information(probabilities: Tensor) -> float:
    """The mutual information between rows and predicted classes, in nats."""
    entropy = torch.special.entr
    return float(entropy(probabilities.mean(0)).sum() - entropy(probabilities).sum(1).mean())


def target_scores(features: Tensor, probabilities: Tensor) -> dict[str, float]:
    """All three scores of (m, d) features and their (m, classes) predicted distributions."""
    if not (features.isfinite().all() and probabilities.isfinite().all()):
        return dict.fromkeys(("nuclear_norm", "class_ami", "information"), 0.0)
    return {
        "nuclear_norm": nuclear_norm(probabilities),
        "class_ami": class_ami(features, probabilities),
        "information": information(probabilities),
    }
