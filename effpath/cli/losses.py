"""The loss whose gradients ``effpath record`` keeps."""

from torch import Tensor
from torch.nn import functional


def loss(scores: Tensor, labels: Tensor | None, task: str) -> Tensor:
    """Summed over the batch, against the labels or else the predictions. A regression sums its outputs."""
    if task == "regression":
        return scores.sum()
    if task == "multi-label":
        wanted = scores > 0 if labels is None else labels
        return functional.binary_cross_entropy_with_logits(scores, wanted.to(scores), reduction="sum")
    classes = scores.argmax(-1) if labels is None else labels.to(scores.device)
    return functional.cross_entropy(scores.flatten(0, -2), classes.flatten(), reduction="sum")
