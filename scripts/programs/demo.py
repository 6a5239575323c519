"""What scripts/demo shows: text converted into S3, mounted, and read with numpy and the loader.

Its argument is a folder for the reader to try things in.
"""

import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.rig.command import MDSFS, Remote, arguments, run_mdsfs
from tests.rig.environment import ROOT, enter_safe_environment, environment_with
from tests.rig.mounts import unmount_lazily
from tests.rig.s3 import moto_server

TEXT = ROOT / "docs/*.md"
TOKENIZER = ROOT / "scripts/byte-tokenizer.json"
TRAINING = """\
from mdsfs_loader import Loader, causal_lm
rows = "mount/packed/length=512/shuffled/seed=7"
loader = Loader(rows, 8, transform=causal_lm, framework="numpy")  # The default is torch.
batches = [batch["input_ids"] for batch in loader]
print(len(batches), "batches of", batches[0].shape, "such as", batches[0], sep="\\n")
"""
BATCH = "mount/packed/length=512/shuffled/seed=7/batches/4/000000/0000000000.safetensors"
TO_PASTE = f"""\
cd {{folder}}
PATH={{programs}}:$PATH
mdsfs convert {{text}} corpus --files --tokenizer {{tokenizer}}
mdsfs mount corpus mount
python -c 'import sys, safetensors.numpy as st; print(st.load_file(sys.argv[1])["input_ids"])' \\
  {BATCH}
mdsfs unmount mount"""


def mdsfs(*args, **options) -> None:
    print("\n$ mdsfs", shlex.join(arguments(*args, **options)))
    done = run_mdsfs(*args, check=False, **options)
    print(done.stdout, end="")
    if done.returncode:
        sys.exit(done.stderr.rstrip())


def show_fetches(server_log: Path) -> None:
    fetched = re.findall(r"GET /\S+/(\S+) HTTP", server_log.read_text())
    shards = [name for name in fetched if name.startswith("shard.")]
    print("Shards fetched so far, by the server's log:", ", ".join(shards) or "none")


def read(mount: Path, server_log: Path) -> None:
    print("The mount holds:", *sorted(path.name for path in mount.iterdir()))
    facts = json.loads((mount / "dataset.json").read_text())
    show_fetches(server_log)

    for index in facts["num_samples"] // 2, facts["num_samples"] - 1:
        name, path = (
            mount / facts["columns"][column]["path"].format(bucket=index // 10_000, index=index)
            for column in ("path", "input_ids")
        )
        tokens = np.load(path)
        print(f'\n>>> np.load("{path}")')
        print(np.array2string(tokens, threshold=6), f"{len(tokens):,} tokens of {name.read_text()}")
        if tokens.tolist() != [*(ROOT / "docs" / name.read_text()).read_bytes(), 256]:
            sys.exit("These are not the tokens of that file.")
        show_fetches(server_log)


def train(mount: Path) -> None:
    print(f"\n$ python\n{TRAINING}")
    environment = environment_with({"PYTHONPATH": ROOT / "loader"})
    if subprocess.run(
        [sys.executable, "-c", TRAINING], cwd=mount.parent, env=environment
    ).returncode:
        sys.exit("The loader failed.")


def invite(folder: Path) -> None:
    print("\nYour turn. These lines convert the text again, and read a shuffled batch as a file:")
    print("four rows, each packed with 512 tokens. To look around, leave out the last line.\n")
    paths = {"folder": folder, "programs": MDSFS.parent, "text": TEXT, "tokenizer": TOKENIZER}
    print(TO_PASTE.format_map({name: shlex.quote(str(path)) for name, path in paths.items()}))


def main(kept: Path) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory(prefix="mdsfs-demo-") as name:
        folder = Path(name).resolve()
        enter_safe_environment(folder / "home")
        print("The text is this manual, and the tokenizer makes a token of each byte.")
        print("The dataset goes to an S3 server on loopback.")
        with moto_server(folder) as server:
            corpus = Remote(f"s3://{server.new_bucket()}/corpus", server.endpoint)
            mdsfs("convert", TEXT, corpus, files=True, tokenizer=TOKENIZER, shard_size="64K")
            mount = folder / "mount"
            mount.mkdir()
            try:
                mdsfs("mount", corpus, mount)
                read(mount, folder / "moto.log")
                train(mount)
                mdsfs("status", mount)
                mdsfs("unmount", mount)
            finally:
                unmount_lazily(mount)
    (kept / "mount").mkdir(parents=True, exist_ok=True)
    # What an earlier run's lines made may be of an older manual, but may also be mounted.
    if not (kept / "mount").is_mount():
        shutil.rmtree(kept / "corpus", ignore_errors=True)
    print("\nEvery sample read was right. The server and the mount are gone.")
    invite(kept)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
