"""What scripts/demo shows: a dataset in S3, mounted, and read with numpy alone.

It leaves a copy of the dataset in the folder that its argument names, for the reader to try.
"""

import json
import re
import shlex
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.rig.command import MDSFS, arguments, run_mdsfs
from tests.rig.corpus import Corpus
from tests.rig.environment import enter_safe_environment
from tests.rig.mounts import unmount_lazily
from tests.rig.s3 import moto_server

CORPUS = Corpus(shards=8, per_shard=500)
BATCH = "mount/packed/length=512,eos=0/shuffled/seed=7/batches/4/000000/0000000000.safetensors"
TO_PASTE = f"""\
cd {{folder}}
PATH={{programs}}:$PATH
mdsfs scan corpus
mdsfs mount corpus mount
python -c 'import sys, safetensors.numpy as st; print(st.load_file(sys.argv[1])["input_ids"])' \\
  {BATCH}
mdsfs unmount mount"""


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


def invite(folder: Path) -> None:
    print(
        "\nYour turn. A copy of the dataset is kept, and these lines read a shuffled batch from it:"
    )
    print("four rows, each packed with 512 tokens. To look around, leave out the last line.\n")
    print(TO_PASTE.format(folder=shlex.quote(str(folder)), programs=shlex.quote(str(MDSFS.parent))))


def main(kept: Path) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory(prefix="mdsfs-demo-") as name:
        folder, corpus = Path(name).resolve(), CORPUS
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
        # An earlier run's copy has the same bytes, and may be mounted.
        if not (kept / "mount").is_mount():
            shutil.copytree(folder / "corpus", kept / "corpus", dirs_exist_ok=True)
            (kept / "mount").mkdir(exist_ok=True)
    print("\nEvery sample read was right. The server and the mount are gone.")
    invite(kept)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
