"""What a user is told when /dev/fuse cannot be opened, and fusermount3 cannot help."""

import errno
import os

import pytest

from mdsfs.errors import MdsfsError
from mdsfs.mounting.mount import mount


@pytest.mark.parametrize("code", [errno.EPERM, errno.ENOENT])
def test_a_pod_gets_advice_for_a_pod(code, monkeypatch, tmp_path):
    """A container's device rules give EPERM, also for a hostPath volume with a good mode."""

    def refuse(*_):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch, pytest.raises(MdsfsError, match="privileged: true"):
        patch.setenv("PATH", str(tmp_path))
        patch.setattr(os, "open", refuse)
        mount(tmp_path, "source", allow_other=False)
