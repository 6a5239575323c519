import os
import random
from io import FileIO

from mdsfs.daemon.journal import RelayJournal, TrialJournal


class Keeper(dict):
    """Stands for the relay."""

    def keep(self, key, fd):
        self[key] = FileIO(os.dup(fd), "r+")

    def inherited(self):
        return {key: FileIO(os.dup(file.fileno()), "r+") for key, file in self.items()}

    def journal(self):
        return RelayJournal(self.inherited(), self.keep)


def test_each_daemon_finds_what_the_last_left_and_the_log_stays_small():
    rng, relay, expected = random.Random(5), Keeper(), {}
    for _ in range(20):
        journal = relay.journal()
        assert dict(journal.items()) == expected
        for _ in range(200):
            key = rng.choice(["a", "b/é", "\udcff", *"cdefg"])
            if rng.random() < 0.2:
                journal.delete(key)
                expected.pop(key, None)
            else:
                expected[key] = rng.randbytes(rng.choice([0, 9, 9000]))
                journal.put(key, expected[key])
    assert os.fstat(relay["journal"].fileno()).st_size < 2 << 20


def test_a_record_that_a_crash_cut_short_is_passed_over():
    for cut in range(1, 20):
        relay = Keeper()
        journal = relay.journal()
        journal.put("key", b"whole")
        journal.put("key", b"torn!")
        relay["journal"].truncate(40 - cut)
        relay.journal().put("next", b"")
        assert dict(relay.journal().items()) == {"key": b"whole", "next": b""}


def test_a_kept_file_outlives_its_name_and_a_trial_changes_nothing(tmp_path):
    relay, path = Keeper(), tmp_path / "scan"
    path.write_bytes(b"kept")
    with path.open("rb") as file:
        relay.journal().put_file("scan", file.fileno())
    path.unlink()
    trial = TrialJournal(relay.inherited())
    trial.put("key", b"value")
    assert os.pread(trial.files()["scan"], 9, 0) == b"kept"
    assert not relay.journal().items()
