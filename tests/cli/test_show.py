"""`mdsfs show`."""

import functools
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from mdsfs.cli.sample import Value
from mdsfs.errors import MdsfsError
from mdsfs.formats.index import parse_index
from mdsfs.tokenizer import load_decoder
from tests.formats.specimens import LITDATA_VALUES, MDS_VALUES, write_specimens
from tests.rig.environment import ROOT
from tests.rig.mds import write_mds

HOSTILE = "one\x1b[2J\r\x07\x9b\x7f\u202e\nsample  9"
WORDS = ["<eos>", "the", "cat", "sat", "\x1b]0;title\x07"]
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [
        {"id": 0, "content": "<eos>", "special": True}
        | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    ],
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {
        "type": "WordLevel",
        "vocab": {w: n for n, w in enumerate(WORDS)},
        "unk_token": "the",
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("show")
    columns = {"ids": "ndarray:int64", "\x1bmeta": "json", "text": "str", "raw": "bytes"}
    for name, first in (("a", 0), ("b", 1000)):
        rows = [
            {
                "ids": [1, 2, 3, 0, -100, 77, 4],
                "\x1bmeta": {HOSTILE: i},
                "text": HOSTILE,
                "raw": b"\x1b",
            }
            for i in range(first, first + 1000)
        ]
        write_mds(folder / name, columns, rows, per_shard=400, compression="zstd")
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER), "utf-8-sig")
    return folder


@pytest.fixture
def show(folder, mdsfs):
    return functools.partial(mdsfs, "show", folder / "a", folder / "b", cache_dir=folder / "cache")


def test_a_sample_is_readable_and_cannot_drive_the_terminal(show, folder):
    said = show(sample="1,405", tokenizer=folder / "tokenizer.json").stdout
    assert said.replace("\n", "").isprintable()
    lines = said.splitlines()
    assert lines[:3] == [
        "sample  1405",
        f"source  {folder / 'b'} (its sample 405)",
        "shard   4, shard.00001.mds.zstd (its row 5)",
    ]
    assert "ids: int64 array of shape [7]" in lines
    assert r"  the cat sat <eos><id -100><id 77>\x1b]0;title\x07" in lines
    assert lines[-2:] == [r"  one\x1b[2J\r\x07\x9b\x7f\u202e", "  sample  9"]


def test_json_has_the_values_of_rows(show, folder):
    said = show(sample="0000001405", tokenizer=folder, json=True).stdout
    assert said.replace("\n", "").isprintable()
    values = {"ids": [1, 2, 3, 0, -100, 77, 4], "\x1bmeta": {HOSTILE: 1405}, "text": HOSTILE}
    assert json.loads(said) == {
        "sample": 1405,
        "source": str(folder / "b"),
        "sample_in_source": 405,
        "shard": 4,
        "shard_file": "shard.00001.mds.zstd",
        "row": 5,
        "values": values | {"raw": "Gw=="},
        "decoded": {"ids": f"the cat sat <eos><id -100><id 77>{WORDS[4]}"},
    }


@pytest.mark.parametrize(("sample", "message"), [("2000", "has 2,000 samples"), ("-1", "from 0")])
def test_a_wrong_number_is_a_usage_error(show, sample, message):
    done = show(f"--sample={sample}", check=False)
    assert done.returncode == 2 and message in done.stderr


def test_every_encoding_can_be_shown(tmp_path):
    folders = {folder.name: folder for folder in write_specimens(tmp_path)}
    shown = {}
    for name, values in (("mds", MDS_VALUES), ("pytrees", LITDATA_VALUES)):
        (schema,) = parse_index((folders[name] / "index.json").read_bytes(), {}).schemas
        for column in schema.columns:
            value = Value("", column.encoding, values[column.encoding.name])
            shown[name, column.encoding.name] = value.as_text()
            value.as_json()
            assert Value("", column.encoding, b"\xff" * 3).as_text()
    assert shown["mds", "pil"][0] == "uint8 array of shape [1, 2, 3]"
    assert shown["mds", "ndarray:int8:2,2"][1] == str(np.array([[1, 2], [3, -1]]))
    assert shown["mds", "float16"] == ("float16", "1.0")
    assert shown["mds", "bytes"] == ("bytes, 2 bytes", r"b'\x00\x01'")
    assert json.loads(shown["pytrees", "json"][1]) == {"k": [{"a": None}, {"a": "z"}]}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        content = json.dumps(TOKENIZER).encode()
        found = self.path == "/org/model/resolve/v2/tokenizer.json"
        self.send_response(200 if found else 404)
        headers = {"ETag": '"1"', "X-Repo-Commit": "a" * 40, "Content-Length": len(content)}
        for name, value in headers.items() if found else [("Content-Length", 0)]:
            self.send_header(name, value)
        self.end_headers()
        if found and self.command == "GET":
            self.wfile.write(content)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


def test_a_tokenizer_comes_from_the_hub_by_name(show, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
        }
        try:
            assert "the cat sat" in show(sample=0, tokenizer="org/model@v2", env=env).stdout
            done = show(sample=0, tokenizer="org/absent", env=env, check=False)
        finally:
            server.shutdown()
    assert done.returncode == 1 and "'org/absent' is no file, and the Hub gave no" in done.stderr


def test_a_wrong_tokenizer_is_named(folder, monkeypatch):
    with pytest.raises(MdsfsError, match="there is no such file"):
        load_decoder("absent/tokenizer.json", offline=True)
    with pytest.raises(MdsfsError, match=r"index.json' is not a tokenizer\.json"):
        load_decoder(str(folder / "a/index.json"), offline=True)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(MdsfsError, match=r"mdsfs\[tokenizers\].*pip install tokenizers"):
        load_decoder(str(folder), offline=True)


def test_the_release_of_tokenizers_that_transformers_4_needs_decodes_alike(folder, peers):
    code = """
        import sys, tokenizers
        from mdsfs.tokenizer import load_decoder
        print(tokenizers.__version__[:2], load_decoder(sys.argv[1], offline=True)([1, 2, 0, 77]))
    """
    assert peers.run(code, folder, cwd=ROOT) == "0. the cat <eos><id 77>\n"
