"""effpath shows which neurons and synapses of a PyTorch model carry a prediction."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from effpath.analysis.ablation import ablate as ablate
    from effpath.analysis.calibration import calibrate as calibrate
    from effpath.analysis.detector import Detector as Detector
    from effpath.analysis.support import unsupported_ops as unsupported_ops
    from effpath.errors import EffpathError as EffpathError
    from effpath.errors import FileFormatError as FileFormatError
    from effpath.errors import MismatchError as MismatchError
    from effpath.errors import NotRecordedError as NotRecordedError
    from effpath.errors import UnsupportedError as UnsupportedError
    from effpath.extraction import extract as extract
    from effpath.paths.classes import ClassPath as ClassPath
    from effpath.paths.classes import ClassPaths as ClassPaths
    from effpath.paths.sample import SamplePath as SamplePath
    from effpath.paths.sample import SamplePaths as SamplePaths
    from effpath.profiling.profile import profile as profile
    from effpath.recording.interventions import intervene as intervene
    from effpath.recording.record import record as record
    from effpath.recording.run import Run as Run
    from effpath.recording.run import recover as recover
    from effpath.report.figures.public import report_figures as report_figures
    from effpath.report.write import write_report as write_report
    from effpath.rules.custom import RuleContext as RuleContext
    from effpath.rules.custom import register_rule as register_rule
    from effpath.selection import Absolute as Absolute
    from effpath.selection import Cumulative as Cumulative
    from effpath.selection import Forward as Forward
    from effpath.selection import Hybrid as Hybrid
    from effpath.selection import LastLayers as LastLayers
    from effpath.store import load as load

# Each name is imported when it is first used, so that the command line starts without torch.
_EXPORTS = {
    "analysis.ablation": "ablate",
    "analysis.calibration": "calibrate",
    "analysis.support": "unsupported_ops",
    "recording.interventions": "intervene",
    "recording.record": "record",
    "recording.run": "Run recover",
    "analysis.detector": "Detector",
    "errors": "EffpathError FileFormatError MismatchError NotRecordedError UnsupportedError",
    "extraction": "extract",
    "paths.classes": "ClassPath ClassPaths",
    "paths.sample": "SamplePath SamplePaths",
    "profiling.profile": "profile",
    "report.figures.public": "report_figures",
    "report.write": "write_report",
    "rules.custom": "RuleContext register_rule",
    "selection": "Absolute Cumulative Forward Hybrid LastLayers",
    "store": "load",
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = sorted(_MODULES)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'effpath' has no attribute {name!r}")
        return getattr(importlib.import_module(f"effpath.{_MODULES[name]}"), name)
