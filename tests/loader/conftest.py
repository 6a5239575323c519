import pytest

from tests.loader.numbered import numbered
from tests.rig.forks import Forks
from tests.rig.needs import need

_PREAMBLE = """
    import torch
    from mdsfs_loader import Loader

    def forbid_files():
        from mdsfs_loader.files import BatchFiles

        def fail(*_):
            raise AssertionError("a batch was read as a file")

        BatchFiles.read_batch = fail

    def plain(value):
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(plain, value))
        return value.numpy().copy() if isinstance(value, torch.Tensor) else value

    def exactly(value):
        if isinstance(value, dict):
            return [(key, exactly(item)) for key, item in value.items()]
        if isinstance(value, list | tuple):
            return list(map(exactly, value))
        is_array = hasattr(value, "dtype")
        return (value.dtype, value.shape, value.tobytes()) if is_array else repr(value)
"""


@pytest.fixture(scope="session")
def with_torch():
    """`with_torch(function, *args)` calls it where torch and the loader can be imported."""
    need("peers")
    with Forks(_PREAMBLE) as forks:
        yield forks


@pytest.fixture(scope="module")
def data(tmp_path_factory, module_mount):
    return module_mount(numbered(tmp_path_factory.mktemp("data")))


@pytest.fixture(scope="session")
def load(with_torch):
    """`load(path, size, state=None, stop=None, **options)` gives the batches and the state.

    The batches have numpy arrays in place of tensors. They are read from files and then directly,
    with no way to read a file, and the two must be equal.
    """

    def run(path, size, state=None, stop=None, **options):
        import os
        from itertools import islice

        results = []
        for os.environ["MDSFS_LOADER_DIRECT"] in "false", "true":
            if results:
                forbid_files()  # noqa: F821
            loader = Loader(path, size, **options)  # noqa: F821
            if state is not None:
                loader.load_state_dict(state)
            results.append((plain(list(islice(loader, stop))), loader.state_dict()))  # noqa: F821
        assert exactly(results[0]) == exactly(results[1])  # noqa: F821
        return results[1]

    return lambda path, *args, **options: with_torch(run, str(path), *args, **options)
