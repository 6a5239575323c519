"""Converts in the test's own process, which saves the start of the command and of its workers."""

import contextlib
import pickle
import sys
import threading

import pytest

from mdsfs.convert import conversion
from mdsfs.convert.converter import Converter
from mdsfs.convert.recipe import Recipe
from mdsfs.convert.settings import Settings
from mdsfs.options import Options


class InlineWorkers(contextlib.AbstractContextManager):
    def __init__(self, count, recipe, first):
        self.count, self._recipe, self._lock = count, recipe, threading.Lock()
        self._converter = Converter(recipe, lambda reply: self._replies.append(reply))

    def __exit__(self, *_):
        pass

    def stop(self):
        pass

    def renew(self):
        pass

    def call(self, place, *request):
        with self._lock:
            self._replies = replies = []
            replies.append(self._converter.call(*pickle.loads(pickle.dumps(request))))
        yield from replies


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def convert(tmp_path, monkeypatch):
    """`convert(input, ..., output, code="def f(record): ...", shard_size=2048)`."""
    monkeypatch.setattr(conversion, "Workers", InlineWorkers)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    written = []

    def run(*paths, code=None, columns=None, tokenizer=None, text="text", options=None, **given):
        *inputs, output = map(str, paths)
        if code and code not in written[-1:]:
            written.append(code)
            (tmp_path / "user_map.py").write_text(f"import numpy as np\n{code}")
            sys.modules.pop("user_map", None)
        function, name = code and f"{tmp_path}/user_map.py:f", tokenizer.name if tokenizer else ""
        recipe = Recipe(function, columns, tokenizer, text, tokenizer_name=name)
        settings = {"whole_files": False, "shard_size": 1 << 20, "compression": "zstd"}
        typed = {name: given.pop(name) for name in Settings.__struct_fields__ if name in given}
        settings |= {"typed": typed, "workers": 1, "part": 1, "parts": 1, "append": False}
        request = conversion.Request(inputs, output, recipe, **settings | given)
        return conversion.convert(
            request, options or Options(), lambda total: contextlib.nullcontext(lambda size: None)
        )

    return run
