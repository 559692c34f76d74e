import pytest

import effpath
from tests.report.digits import SCRIPT, digits


@pytest.fixture(scope="session")
def report(tmp_path_factory):
    """A report with every section, made from files alone."""
    folder = tmp_path_factory.mktemp("report")
    objects = digits().given | {"classes": digits().classes}
    files = {name: folder / f"{name}.h5" for name in objects}
    for name, each in objects.items():
        each.save(files[name])
    out = folder / "report.html"
    effpath.write_report(out=out, **files, set_names=("@clean", "<u>noisy"), title=SCRIPT, data=SCRIPT)
    return out
