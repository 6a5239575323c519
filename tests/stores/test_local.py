import os
import shutil
import time

import pytest

from mdsfs.errors import ChangedError, MissingError
from mdsfs.stores.model import Precondition
from tests.stores.sites import one_store, read


@pytest.fixture
def mounted(tmp_path):
    """A store and its guard, beside another version that is older and has the same sizes."""
    for version in ("new", "old"):
        (tmp_path / version / "part").mkdir(parents=True)
        (tmp_path / version / "index.json").write_text("{}")
        (tmp_path / version / "part/shard").write_text(version)
    (tmp_path / "current").symlink_to("old")
    store = one_store(tmp_path / "current")
    info = store.stat("index.json", Precondition())
    time.sleep(2 * info.tick / 1e9)
    return store, Precondition(not_after=info.now)


def move_folder(root, name):
    (root / "old" / name).rename(root / "gone")
    (root / "new" / name).rename(root / "old" / name)


def point_link(root):
    (root / "current").unlink()
    (root / "current").symlink_to("new")


@pytest.mark.parametrize(
    "replace",
    [
        lambda root: (root / "new/part/shard").rename(root / "old/part/shard"),
        lambda root: shutil.copy2(root / "new/part/shard", root / "old/part/shard"),
        lambda root: move_folder(root, "part"),
        lambda root: move_folder(root, ""),
        point_link,
    ],
    ids=["mv", "cp -p", "mv of a folder", "mv of the source", "ln -sfn"],
)
def test_a_replacement_that_keeps_old_times_is_seen(mounted, tmp_path, replace):
    store, guard = mounted
    assert read(store, "part/shard", guard) == b"old"
    replace(tmp_path)
    with pytest.raises(ChangedError):
        read(store, "part/shard", guard)


def test_a_new_neighbour_is_no_change(mounted, tmp_path):
    store, guard = mounted
    (tmp_path / "old/part/notes").touch()
    (tmp_path / "old/notes").touch()
    assert read(store, "part/shard", guard) == b"old"


def test_a_file_dated_in_the_future_is_served(tmp_path):
    (tmp_path / "shard").write_text("tomorrow")
    os.utime(tmp_path / "shard", (0, time.time() + 86_400))
    assert read(one_store(tmp_path), "shard", Precondition(not_after=time.time_ns())) == b"tomorrow"


def test_a_file_that_changes_while_it_is_read_is_an_error(tmp_path):
    (tmp_path / "shard").write_bytes(bytes(3 << 20))
    with one_store(tmp_path).get("shard", Precondition()) as download:
        next(download.chunks)
        os.truncate(tmp_path / "shard", 2 << 20)
        with pytest.raises(ChangedError):
            next(download.chunks)


def test_a_pipe_in_a_files_place_does_not_hang(tmp_path):
    os.mkfifo(tmp_path / "shard")
    with pytest.raises(MissingError, match="not a file"):
        read(one_store(tmp_path), "shard")
