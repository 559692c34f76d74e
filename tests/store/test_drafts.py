"""Plain files, which appear whole or not at all."""

import pytest

from effpath.store.files import Drafts
from tests.store.full_disk import failing_at_each_write


@pytest.mark.parametrize("for_good", [False, True])
def test_no_file_appears_unless_all_are_whole(tmp_path, for_good):
    page, table = tmp_path / "page.html", tmp_path / "numbers" / "table.csv"
    page.write_text("older")

    def write():
        with Drafts("replace") as drafts:
            drafts.folder(table.parent)
            drafts.text(table).writelines(["é\r\n"] * 50_000)
            drafts.binary(page).write(b"newer")

    for error in failing_at_each_write(write, tmp_path, for_good=for_good):
        assert str(tmp_path) in str(error) and ".tmp" not in str(error)
        assert list(tmp_path.iterdir()) == [page] and page.read_text() == "older"
    assert page.read_text() == "newer" and table.read_bytes() == "é\r\n".encode() * 50_000


def test_a_file_that_appears_meanwhile_is_kept_and_so_is_the_draft(tmp_path):
    with pytest.raises(FileExistsError, match="left at"), Drafts("error") as drafts:
        drafts.text(tmp_path / "a.csv").write("mine")
        (tmp_path / "a.csv").write_text("theirs")
    assert [each.read_text() for each in sorted(tmp_path.iterdir())] == ["theirs", "mine"]
