"""One file for each command."""

from effpath.cli.commands import (
    circuit,
    compare,
    demo,
    detect,
    differences,
    explain,
    export,
    extract,
    info,
    merge,
    outliers,
    profile,
    prune,
    record,
    repair,
    report,
)

COMMANDS = [
    demo.demo,
    explain.explain,
    report.report,
    record.record,
    extract.extract,
    profile.profile,
    merge.merge,
    circuit.circuit,
    compare.compare,
    differences.differences,
    outliers.outliers,
    repair.repair,
    prune.prune,
    detect.detect,
    export.export,
    info.info,
]
