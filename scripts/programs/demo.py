"""What scripts/demo shows: a dataset in S3, mounted, and read with numpy alone."""

import json
import re
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.rig.command import arguments, run_mdsfs
from tests.rig.corpus import Corpus
from tests.rig.environment import enter_safe_environment
from tests.rig.mounts import unmount_lazily
from tests.rig.s3 import moto_server


def mdsfs(*args, **options) -> None:
    print("\n$ mdsfs", *arguments(*args, **options))
    done = run_mdsfs(*args, check=False, **options)
    print(done.stdout, end="")
    if done.returncode:
        sys.exit(done.stderr.rstrip())


def show_fetches(server_log: Path) -> None:
    fetched = re.findall(r"GET /\S+/(\S+) HTTP", server_log.read_text())
    print("Fetched so far, by the server's log:", ", ".join(fetched))


def read(mount: Path, corpus: Corpus, server_log: Path) -> None:
    print("The mount holds:", *sorted(path.name for path in mount.iterdir()))
    pattern = json.loads((mount / "dataset.json").read_text())["columns"]["input_ids"]["path"]
    names = list((mount / "samples/input_ids/000000").iterdir())
    print(f"samples/input_ids/000000 lists {len(names):,} files.")
    show_fetches(server_log)

    for index in 1234, 1235, 3999:
        path = mount / pattern.format(bucket=index // 10_000, index=index)
        tokens = np.load(path)
        print(f'\n>>> np.load("{path}")')
        print(np.array2string(tokens, threshold=6), tokens.dtype, f"{len(tokens):,} tokens")
        if not np.array_equal(tokens, corpus.tokens(index)):
            sys.exit("These are not the tokens that were written.")
        show_fetches(server_log)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory(prefix="mdsfs-demo-") as name:
        folder, corpus = Path(name).resolve(), Corpus(shards=8, per_shard=500)
        enter_safe_environment(folder / "home")
        print(f"Writing {len(corpus):,} samples as {corpus.shards} zstd shards, and uploading them")
        print("to an S3 server on loopback.")
        with moto_server(folder) as server:
            source = server.upload(corpus.write(folder / "corpus"), prefix="tokens")
            mount = folder / "mount"
            mount.mkdir()
            try:
                mdsfs("mount", source, mount)
                read(mount, corpus, folder / "moto.log")
                mdsfs("status", mount)
                mdsfs("unmount", mount)
            finally:
                unmount_lazily(mount)
    print("\nEvery sample read was right. The server, the mount and the files are gone.")


if __name__ == "__main__":
    main()
