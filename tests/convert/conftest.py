"""Converts in the test's own process, which saves the start of the command and of its workers."""

import contextlib
import pickle
import sys
import threading
from concurrent.futures import Future

import pytest

from mdsfs.convert import conversion
from mdsfs.convert.recipe import Converter, Recipe
from mdsfs.options import Options


class InlineWorkers(contextlib.AbstractContextManager):
    def __init__(self, count, recipe):
        self.count, self._converter, self._lock = count, Converter(recipe), threading.Lock()

    def __exit__(self, *_):
        pass

    def submit(self, *request):
        future = Future()
        try:
            with self._lock:
                future.set_result(self._converter.call(*pickle.loads(pickle.dumps(request))))
        except Exception as error:
            future.set_exception(error)
        return future


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def convert(tmp_path, monkeypatch):
    """`convert(input, ..., output, code="def f(record): ...", shard_size=2048)`."""
    monkeypatch.setattr(conversion, "Workers", InlineWorkers)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(*paths, code=None, columns=None, tokenizer=None, text="text", options=None, **given):
        *inputs, output = map(str, paths)
        if code:
            (tmp_path / "user_map.py").write_text(f"import numpy as np\n{code}")
            sys.modules.pop("user_map", None)
        recipe = Recipe(code and f"{tmp_path}/user_map.py:f", columns, tokenizer, text)
        settings = {"whole_files": False, "shard_size": 1 << 20, "compression": "zstd"}
        settings |= {"workers": 1, "part": 1, "parts": 1, "append": False}
        request = conversion.Request(inputs, output, recipe, **settings | given)
        return conversion.convert(
            request, options or Options(), lambda total: contextlib.nullcontext(lambda size: None)
        )

    return run
