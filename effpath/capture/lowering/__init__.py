"""From torch's ops to effpath's steps. ATen's names vary with grad mode, device and version, and end here."""

from effpath.capture.lowering import indexed, moves, pointwise, recurrent, sampling, spectra, sums  # noqa: F401
from effpath.capture.lowering.registry import DECOMPOSITIONS, FUNCTIONS, OPS, Op

__all__ = ["DECOMPOSITIONS", "FUNCTIONS", "OPS", "Op"]
