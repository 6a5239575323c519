import os
import shutil
from pathlib import Path

import numpy as np

from mdsfs.cache import token_counts
from mdsfs.cache.token_counts import load_counts, save_counts

STORED = Path(__file__).parent / "stored/counts-1"
KEY = "0123456789abcdef0123456789abcdef"


def test_stored_counts_are_read_and_damaged_ones_are_not(tmp_path):
    cache = shutil.copytree(STORED, tmp_path / "v1")
    assert load_counts(cache, KEY, 3).tolist() == [0, 14_580_000, 2**32 - 2]
    assert load_counts(cache, KEY, 2) is None
    (path,) = cache.glob("counts/*")
    path.write_bytes(b"\1" + path.read_bytes()[1:])
    assert load_counts(cache, KEY, 3) is None


def test_the_least_recently_used_counts_make_room(tmp_path, monkeypatch):
    monkeypatch.setattr(token_counts, "MAX_BYTES", 250_000)
    for age, key in enumerate("ab"):
        save_counts(tmp_path, key, np.arange(10_000))
        os.utime(tmp_path / f"counts/{key}.counts", (age, age))
    load_counts(tmp_path, "a", 10_000)
    save_counts(tmp_path, "c", np.arange(15_000))
    assert sorted(os.listdir(tmp_path / "counts")) == ["a.counts", "c.counts"]


def test_a_cache_that_cannot_be_written_costs_only_a_warning(tmp_path, caplog):
    save_counts(tmp_path / "deleted", KEY, np.arange(3))
    assert "cannot keep token counts" in caplog.text
