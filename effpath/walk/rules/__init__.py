"""One small rule for each kind of step: given critical outputs, which inputs become critical."""

from effpath.walk.rules import attention, contractions, custom, indexed, moves, pointwise, recurrent, windows  # noqa: F401
from effpath.walk.rules.registry import RULES, Critical, Links

__all__ = ["RULES", "Critical", "Links"]
