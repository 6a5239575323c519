import pytest

from tests.rig.forks import Forks
from tests.rig.needs import need

_PREAMBLE = """
    import torch
    from mdsfs_loader import Loader

    def plain(value):
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(plain, value))
        return value.numpy().copy() if isinstance(value, torch.Tensor) else value
"""


@pytest.fixture(scope="session")
def with_torch():
    """`with_torch(function, *args)` calls it where torch and the loader can be imported."""
    need("peers")
    with Forks(_PREAMBLE) as forks:
        yield forks


@pytest.fixture(scope="session")
def load(with_torch):
    """`load(path, size, state=None, stop=None, **options)` gives the batches and the state.

    The batches have numpy arrays in place of tensors.
    """

    def run(path, size, state=None, stop=None, **options):
        from itertools import islice

        loader = Loader(path, size, **options)  # noqa: F821
        if state is not None:
            loader.load_state_dict(state)
        return plain(list(islice(loader, stop))), loader.state_dict()  # noqa: F821

    return lambda path, *args, **options: with_torch(run, str(path), *args, **options)
