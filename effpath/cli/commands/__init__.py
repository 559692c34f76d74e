"""One file for each command."""

from effpath.cli.commands import compare, demo, detect, export, extract, info, merge, profile, record, report

COMMANDS = [
    demo.demo,
    report.report,
    record.record,
    extract.extract,
    profile.profile,
    merge.merge,
    compare.compare,
    detect.detect,
    export.export,
    info.info,
]
