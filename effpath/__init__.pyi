"""The public names. ``__init__.py`` imports each when it is first used."""

from .analysis.calibration import calibrate as calibrate
from .analysis.detection.detector import Detector as Detector
from .analysis.editing.ablation import ablate as ablate
from .analysis.editing.repair import choose_repair as choose_repair
from .analysis.editing.switching import switch_off as switch_off
from .analysis.faithfulness.measure import faithfulness as faithfulness
from .analysis.groups.differences import differences as differences
from .analysis.groups.importance import importance as importance
from .analysis.groups.outliers import clusters as clusters
from .analysis.groups.outliers import outliers as outliers
from .analysis.support import unsupported_ops as unsupported_ops
from .core.errors import EffpathError as EffpathError
from .core.errors import FileFormatError as FileFormatError
from .core.errors import MismatchError as MismatchError
from .core.errors import NotRecordedError as NotRecordedError
from .core.errors import UnsupportedError as UnsupportedError
from .core.selection import Absolute as Absolute
from .core.selection import Cumulative as Cumulative
from .core.selection import Forward as Forward
from .core.selection import Hybrid as Hybrid
from .core.selection import LastLayers as LastLayers
from .effects.circuit import Circuit as Circuit
from .effects.circuit_sets import Circuits as Circuits
from .effects.circuit_sets import ClassCircuits as ClassCircuits
from .effects.circuits import circuits as circuits
from .effects.patching import patch as patch
from .extraction.extract import extract as extract
from .loading import load as load
from .paths.class_path import ClassPath as ClassPath
from .paths.classes import ClassPaths as ClassPaths
from .paths.sample import SamplePath as SamplePath
from .paths.sample import SamplePaths as SamplePaths
from .profiling.profile import profile as profile
from .recording.interventions import intervene as intervene
from .recording.record import record as record
from .recording.run import Run as Run
from .recording.run import recover as recover
from .report.figures.public import report_figures as report_figures
from .report.show import show as show
from .report.write import write_report as write_report
from .store.disk import FileInUseError as FileInUseError
from .store.disk import WriteError as WriteError
from .walk.rules.custom import RuleContext as RuleContext
from .walk.rules.custom import register_rule as register_rule

__version__: str
