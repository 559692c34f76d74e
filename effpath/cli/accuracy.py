"""Notices a model that does no better than guessing, which usually means that it is fed wrongly."""

import math

from effpath.cli.messages import warn


def near_chance(correct: int, samples: int, classes: int) -> bool:
    """Whether accuracy is within a tenth of the way from guessing to perfect, or within guessing's noise.

    A handful of samples cannot tell, and neither can a score in the upper half of that range.
    """
    if samples < 10:
        return False
    chance = 1 / classes
    noise = 2 * math.sqrt(chance * (1 - chance) / samples)
    return correct / samples < chance + min(max(noise, (1 - chance) / 10), (1 - chance) / 2)


def check_accuracy(correct: int, samples: int, classes: int) -> bool:
    """Warn if accuracy is near chance, and say whether it is."""
    if suspect := near_chance(correct, samples, classes):
        warn(
            f"accuracy is {correct / samples:.1%} on {samples:,} samples, "
            f"and guessing gives {1 / classes:.1%}. "
            "The labels or the preprocessing are probably wrong: check the mapping above, --weights, "
            "--resize, --mean and --std."
        )
    return suspect
