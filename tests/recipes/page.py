"""The recipes of docs/frameworks.md, and a corpus to run them on."""

import numpy as np

from tests.rig.corpus import Corpus
from tests.rig.docs import code_blocks

CORPUS = Corpus(shards=6, per_shard=40)
TOKENS = [CORPUS.tokens(i).tolist() for i in range(len(CORPUS))]
FLAT = np.concatenate(TOKENS).tolist()

QUIET = {
    "HF_DATASETS_OFFLINE": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}

RUNNER = """
import importlib.util, json, sys, traceback
import numpy

assert importlib.util.find_spec("mdsfs") is None
results = {}
for name, code in json.loads(sys.argv[1]).items():
    seen = []

    def train(tokens, *more):
        seen.append([numpy.asarray(tokens).tolist(), *more])

    try:
        exec(code, {"train": train})
        results[name] = seen
    except Exception:
        results[name] = traceback.format_exc()
with open("results.json", "w") as file:
    json.dump(results, file)
"""
"""Runs recipes, given as JSON, and saves each one's calls of `train`, or its traceback."""


def recipe(heading, language, mount):
    (code,) = code_blocks("docs/frameworks.md", language, heading)
    if language == "python":
        code = code_blocks("docs/frameworks.md", language, "Recipes")[0] + code
    return code.replace("/mnt/corpus", str(mount))


def mount_corpus(folder, server, mdsfs, mount):
    """Compressed, on S3, scanned, and under a cache that holds half of it."""
    source = server.upload(CORPUS.write(folder / "data"))
    options = {"cache_dir": folder / "cache", "cache_size": "700K"}
    mdsfs("scan", source, **options)
    return mount(source, **options)
