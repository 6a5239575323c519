"""The soak's direct reader, in the peers' environment. It answers each line with the next batch.

An answer is a pickle: the samples and whether they were read directly, or else an OSError.
"""

import itertools
import pickle
import sys

from mdsfs_loader import Loader


def answers(mount: str):
    for seed in itertools.count():
        loader = Loader(f"{mount}/shuffled/seed={seed},lanes=2,window=1", 8)
        while True:
            try:
                for batch in loader:
                    tokens = [each.numpy().tobytes() for each in batch["input_ids"]]
                    samples = zip(batch["__index__"].tolist(), batch["id"], tokens, strict=True)
                    yield list(samples), not loader._files_in_a_row
                break
            except OSError as error:
                yield error
                loader.load_state_dict(loader.state_dict())


if __name__ == "__main__":
    for _, answer in zip(sys.stdin, answers(sys.argv[1]), strict=False):
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.flush()
