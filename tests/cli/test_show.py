"""`mdsfs show`."""

import functools
import json
import sys
import sysconfig
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from mdsfs.cli.sample import Value
from mdsfs.dataset.tokenizer import load_decoder
from mdsfs.errors import MdsfsError
from mdsfs.formats.index import parse_index
from tests.cli.word_tokenizer import TOKENIZER, WORDS
from tests.formats.specimens import LITDATA_VALUES, MDS_VALUES, write_specimens
from tests.rig.environment import ROOT
from tests.rig.mds import write_mds
from tests.views.facts import write_with_facts

HOSTILE = "one\x1b[2J\r\x07\x9b\x7f\u202e\nsample  9"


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


def test_a_mounts_folder_shows_a_sample_as_its_sources_do(show, folder, mount, mdsfs):
    mounted = mount(folder / "a", folder / "b")
    plan = mounted / "select/sources=1/shuffled/seed=1"
    for options in {}, {"json": True}:
        options = options | {"sample": 1405, "tokenizer": folder}
        assert mdsfs("show", plan, **options).stdout == show(**options).stdout
    said = mdsfs("show", mounted / "select/columns=text", sample=0, json=True).stdout
    assert json.loads(said)["values"] == {"text": HOSTILE}
    said = mdsfs("show", mounted / "mds", sample=0, json=True, cache_dir=folder / "cache").stdout
    assert json.loads(said)["source"] == str(mounted / "mds")
    assert "no key 'sed'" in mdsfs("show", mounted / "shuffled/sed=1", sample=0, check=False).stderr


def test_a_packed_row_shows_its_documents_and_their_inputs(folder, mount, mdsfs, tmp_path):
    samples = [{"input_ids": [1 + n % 3] * 3} for n in range(8)]
    inputs = [
        {"url": url, "samples": n} for url, n in [("a", 3), ("empty", 0), (None, 1), ("b", 4)]
    ]
    columns = {"input_ids": "ndarray:uint16:3"}
    mounted = mount(
        write_with_facts(tmp_path / "whole", columns, samples, None, inputs=inputs),
        write_with_facts(tmp_path / "edited", columns, samples[:2], None, inputs=inputs),
    )
    plan = mounted / "packed/length=10,eos=0/shuffled/seed=1"
    row = json.loads(mdsfs("show", plan, sample=1, tokenizer=folder, json=True).stdout)
    assert row["values"]["input_ids"] == [3, 0, 1, 1, 1, 0, 2, 2, 2, 0]
    assert row["decoded"] == {"input_ids": ["sat <eos>", "the the the <eos>", "cat cat cat <eos>"]}
    keys = "sample", "length", "input", "sample_in_input"
    assert [[each[key] for key in keys] for each in row["documents"]] == [
        [2, 2, "a", 2], [3, 4, None, None], [4, 4, "b", 0],
    ]  # fmt: skip
    said = mdsfs("show", plan, sample=1, tokenizer=folder).stdout
    assert "input   b (its sample 0)\ntokens  4\n  cat cat cat <eos>\n" in said
    assert json.loads(mdsfs("show", mounted, sample=8, json=True).stdout)["input"] is None
    assert "the dataset has 5 rows" in mdsfs("show", plan, sample=5, check=False).stderr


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
        "input": None,
        "sample_in_input": None,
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


def test_a_tokenizer_with_another_vocabulary_is_refused(folder, tmp_path, mdsfs, mount):
    words, toy = folder / "tokenizer.json", ROOT / "scripts/byte-tokenizer.json"
    (tmp_path / "in.jsonl").write_text('{"text": "the cat sat"}\n')
    sources = tmp_path / "words", tmp_path / "toy"
    for source, tokenizer in zip(sources, (words, toy), strict=True):
        mdsfs("convert", tmp_path / "in.jsonl", source, tokenizer=tokenizer, workers=1)
    top = mount(*sources).path
    for places, sample in (
        (sources, 1),
        ([top], 1),
        ([top / "select/sources=1/packed/length=12"], 0),
    ):
        refused = mdsfs("show", *places, sample=sample, tokenizer=words, check=False)
        assert (refused.returncode, refused.stdout) == (1, "")
        assert "tokenized with 'byte-tokenizer.json'" in refused.stderr
        assert "the cat sat" in mdsfs("show", *places, sample=sample, tokenizer=toy).stdout
    assert "the cat sat" in mdsfs("show", top, sample=0, tokenizer=words).stdout


def test_the_release_of_tokenizers_that_transformers_4_needs_decodes_alike(folder, peers):
    code = """
        import sys, tokenizers
        sys.path.append(sys.argv[2])  # For the libraries that only mdsfs needs.
        from mdsfs.dataset.tokenizer import load_decoder
        print(tokenizers.__version__[:2], load_decoder(sys.argv[1], offline=True)([1, 2, 0, 77]))
    """
    assert (
        peers.run(code, folder, sysconfig.get_path("platlib"), cwd=ROOT)
        == "0. the cat <eos><id 77>\n"
    )
