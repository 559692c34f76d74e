"""A disk that fills up at a chosen write, for the tests of everything that writes a file."""

import errno
import itertools
import os
import shutil
from contextlib import contextmanager

import pytest

from effpath.store.disk import WriteError


@contextmanager
def disk_full(at, *, for_good=False):
    """Refuse write number ``at`` and, ``for_good``, all after it. Yields a list of the refused writes.

    Making a folder, setting a file's length and waiting for the disk count as writes. The refused write
    stores half its bytes, as on a real disk.
    """
    numbers, refused = itertools.count(), []

    def filling(name):
        real = getattr(os, name)

        def call(target, *args, **kwargs):
            if name == "mkdir" and os.path.isdir(target):
                return real(target, *args, **kwargs)
            number = next(numbers)
            if number == at or (for_good and number > at):
                if name == "write" and not refused:
                    real(target, args[0][: len(args[0]) // 2])
                refused.append(name)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return None if name == "fsync" else real(target, *args, **kwargs)  # the tests need not wait

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("write", "fsync", "ftruncate", "mkdir"):
            patch.setattr(os, name, filling(name))
        yield refused


def failing_at_each_write(write, folder, *, for_good=False, step=1):
    """Call ``write()`` again and again, with the disk full at its first write, its second, and so on.

    Each call must raise a ``WriteError``, which is yielded once the disk has room again, for the caller to
    look at what is left. ``folder`` is then put back as it was. The last call meets no full disk, and its
    files stay.
    """
    before = {file: file.read_bytes() if file.is_file() else None for file in sorted(folder.rglob("*"))}
    for at in itertools.count(0, step):
        with disk_full(at, for_good=for_good) as refused:
            try:
                write()
                break
            except WriteError as error:
                raised = error
        assert raised.errno == errno.ENOSPC and "no room on its disk" in str(raised)
        yield raised
        for each in folder.iterdir():
            shutil.rmtree(each) if each.is_dir() else each.unlink()
        for file, content in before.items():
            file.mkdir() if content is None else file.write_bytes(content)
    assert at and not refused, f"write {at} failed, and nothing was raised"
