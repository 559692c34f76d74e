import pytest

import effpath
from tests.report.digits import SCRIPT, digits


@pytest.fixture(scope="session")
def report(tmp_path_factory):
    """A report with every section, its paths read from files."""
    folder = tmp_path_factory.mktemp("report")
    objects = digits().given | {"classes": digits().classes}
    files = {name: folder / f"{name}.h5" for name in objects}
    for name, each in objects.items():
        each.save(files[name])
    out, names = folder / "report.html", ("@clean", "<u>noisy")
    effpath.write_report(out=out, **files, **digits().extras, set_names=names, title=SCRIPT, data=SCRIPT)
    return out
