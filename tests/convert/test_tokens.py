"""Tokens equal transformers', and a dataset says what they are."""

import json
import shutil
import subprocess
import sys
import textwrap

import pytest

from mdsfs.errors import DatasetError, UsageError
from tests.convert.datasets import (
    BYTE_TOKENIZER,
    GPT2,
    ROBERTA,
    SMOL,
    T5,
    about,
    read,
    records,
    write,
)
from tests.rig.environment import TOOLS, environment_with
from tests.rig.needs import need

ROWS = [{"text": row["text"]} for row in records(60)]
RENDERED = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>"
TRANSFORMERS_5 = {"PYTHONPATH": TOOLS / "transformers-5"}
"""Beside mdsfs, this gives transformers with no torch."""

CALL = '<tool_call>{"name": "add", "arguments": {"b": 2, "a": 1}}</tool_call>'
TALKS = [
    [("user", "Hi"), ("assistant", "Hello"), ("user", "Hello"), ("assistant", "Hi, 猫 🙂")],
    [("system", "You are the assistant\n"), ("user", "1+2?"), ("assistant", "3")],
    [("user", "1+2?"), ("assistant", CALL), ("tool", "3"), ("assistant", "It is 3.")],
    [("assistant", "Who is there?"), ("user", "Me"), ("assistant", "")],
]
TOOL_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.thought and loop.last %}({{ m.thought }})\n{% endif %}{{ m.content or '' }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FUNCTION = {"name": "add", "arguments": {"b": 2, "a": 1}}
WITH_TOOLS = {
    "tools": [{"type": "function", "function": {"name": "add", "description": "Adds."}}],
    "messages": [
        {"role": "user", "content": "1+2?"},
        {
            "role": "assistant",
            "content": "",
            "thought": "hm",
            "tool_calls": [{"function": FUNCTION}],
        },
        {"role": "tool", "content": "3"},
        {"role": "assistant", "content": "4", "weight": 0},
        {"role": "user", "content": "No."},
        {"role": "assistant", "content": "3", "thought": "easy"},
    ],
}
THEIRS = """
    import itertools, json, os, sys
    os.environ["USE_TORCH"] = "0"
    from transformers import AutoTokenizer

    found = []
    for folder, records, stored in json.loads(sys.argv[1]):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        for record, row in zip(records, stored, strict=True):
            if "text" in record:
                found.append(tokenizer(record["text"])["input_ids"])
                continue
            ids = tokenizer.apply_chat_template(record["messages"], tools=record.get("tools"))
            runs = itertools.groupby(row["labels"], lambda label: label != -100)
            found.append([ids, [tokenizer.decode(list(run)) for counts, run in runs if counts]])
    print(json.dumps(found))
"""


@pytest.fixture(autouse=True)
def tokenizers():
    need(SMOL.exists(), "tokenizers from the Hub: run scripts/setup --all")


def messages(talk):
    return [{"role": role, "content": content} for role, content in talk]


def ids_of(folder):
    return [row["input_ids"] for row in read(folder)]


def with_template(folder, template):
    shutil.copytree(SMOL.parent, folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    write(folder / "tokenizer_config.json", [settings | {"chat_template": template}])
    return folder


def test_documents_have_transformers_ids_and_their_ends(tmp_path, convert, mdsfs, peers):
    source, given, ours = write(tmp_path / "in.jsonl", ROWS), [], []
    ends = {GPT2: (None, 50256), ROBERTA: (0, 2), T5: (None, 1)}
    for tokenizer, (bos, eos) in ends.items():
        convert(source, out := tmp_path / tokenizer.parent.name, tokenizer=tokenizer)
        facts = about(out)["tokenizer"]
        assert (facts["bos"], facts["eos"]) == (bos, eos)
        assert eos in facts["special"].values()
        assert all(ids[-1] == eos for ids in ids_of(out))
        # transformers adds RoBERTa's and T5's ends itself.
        ours += [ids[: -1 if tokenizer == GPT2 else None] for ids in ids_of(out)]
        given.append([str(tokenizer.parent), ROWS, ROWS])
    assert ours == peers.json(THEIRS, json.dumps(given))
    # That folder has a release of tokenizers from before 1.0, whose interface differs.
    mdsfs("convert", source, tmp_path / "older", tokenizer=T5, env=TRANSFORMERS_5)
    assert read(tmp_path / "older") == read(out)


def test_chat_is_the_template_with_loss_on_the_answers(tmp_path, mdsfs, peers):
    plain = [{"messages": messages(talk)} for talk in TALKS]
    roles = {"user": "human", "assistant": "gpt", "system": "system", "tool": "observation"}
    share_gpt = [{"messages": [{"from": roles[r], "value": c} for r, c in t]} for t in TALKS]
    models = SMOL.parent, with_template(tmp_path / "model", TOOL_TEMPLATE)
    tools_as_text = WITH_TOOLS | {"tools": json.dumps(WITH_TOOLS["tools"])}
    saved = plain + share_gpt, [plain[0], WITH_TOOLS, tools_as_text]
    meant, written = (plain + plain, [plain[0], WITH_TOOLS, WITH_TOOLS]), []
    for n, (model, rows) in enumerate(zip(models, saved, strict=True)):
        source, out = write(tmp_path / f"{n}.jsonl", rows), tmp_path / str(n)
        mdsfs("convert", source, out, tokenizer=model, chat="messages", env=TRANSFORMERS_5)
        written.append(read(out))
        assert (about(out)["tokenizer"]["bos"], about(out)["tokenizer"]["eos"]) == (None, None)
    given = list(zip(map(str, models), meant, written, strict=True))
    answers = [[text for role, text in talk if role == "assistant"] for talk in TALKS]
    answers = [*answers, *answers, answers[0], *[[json.dumps(FUNCTION), "(easy)\n3"]] * 2]
    theirs = peers.json(THEIRS, json.dumps(given))
    for row, (ids, learnt), texts in zip(written[0] + written[1], theirs, answers, strict=True):
        assert row.keys() == {"input_ids", "labels"}
        assert row["input_ids"] == ids
        assert all(label in (-100, id) for id, label in zip(ids, row["labels"], strict=True))
        assert learnt == [f"{text}<|im_end|>" for text in texts]


def test_chat_stops_where_it_would_learn_the_wrong_thing(tmp_path):
    code = """
        import json, sys
        from pathlib import Path
        from mdsfs.convert.chat import ChatEncoder

        for folder, record in json.loads(sys.argv[1]):
            try:
                encoder = ChatEncoder(Path(folder, "tokenizer.json"))
                encoder.encode(record["messages"], record.get("tools"), None, parse=False)
                print("accepted")
            except Exception as error:
                print(error)
    """
    backwards = "{% for m in messages | reverse %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    talk = {"messages": messages(TALKS[0])}
    cases = [
        (SMOL.parent, WITH_TOOLS, "leaves out 'add' of 'tools'"),
        (SMOL.parent, WITH_TOOLS | {"tools": None}, "leaves out 'add' of 'tool_calls'"),
        (
            SMOL.parent,
            {"messages": messages([("user", RENDERED), ("assistant", "")])},
            "spells out",
        ),
        (SMOL.parent, {"messages": messages(TALKS[0][:1])}, "no message has the role"),
        (SMOL.parent, {"messages": [{"from": "bing", "value": "Hi"}]}, "needs a role"),
        (SMOL.parent, {"messages": "Hi"}, "needs a list"),
        (with_template(tmp_path / "model", backwards), talk, "cannot be told apart"),
        (GPT2.parent, talk, "no chat template"),
    ]
    given = json.dumps([case[:2] for case in cases], default=str)
    command = [sys.executable, "-c", textwrap.dedent(code), given]
    said = subprocess.check_output(command, env=environment_with(TRANSFORMERS_5), text=True)
    for line, (*_, message) in zip(said.splitlines(), cases, strict=True):
        assert message in line


def test_rendered_text_needs_a_choice(tmp_path, convert, mdsfs, out):
    source = write(tmp_path / "in.jsonl", [{"text": RENDERED}] * 2 + [{"text": "Hi"}])
    with pytest.raises(UsageError, match=r"2 of the first 3 .*--special-tokens parse"):
        convert(source, out, tokenizer=SMOL)
    done = mdsfs("convert", source, out, tokenizer=SMOL.parent, special_tokens="parse")
    assert "2 records spelt out a special token" in done.stdout
    assert about(out)["tokenizer"]["name"] == "SmolLM2-135M-Instruct"
    convert(write(tmp_path / "more.jsonl", [{"text": RENDERED}]), out, tokenizer=SMOL, append=True)
    first, _, plain, appended = ids_of(out)
    assert (len(first), first[0], first[-1], first.count(2), plain[-1]) == (12, 1, 2, 2, 2)
    assert appended == first
    convert(source, tmp_path / "text", tokenizer=SMOL, special_tokens="text")
    assert len(ids_of(tmp_path / "text")[0]) == 36 + 1


@pytest.mark.parametrize(("tokenizer", "token"), [(T5, "</s>"), (GPT2, "<|endoftext|>")])
def test_a_spelt_out_end_is_plain_text(tmp_path, convert, out, tokenizer, token):
    source = write(tmp_path / "in.jsonl", [{"text": f"a {token} b{token}"}, *ROWS])
    outcome = convert(source, out, tokenizer=tokenizer)
    assert ids_of(out)[0].count(outcome.eos) == 1
    assert outcome.finished.records["with_special_tokens"] == 1


def test_dropout_is_turned_off(tmp_path, convert, out):
    settings = json.loads(GPT2.read_text())
    settings["model"]["dropout"] = 0.5
    source = write(tmp_path / "in.jsonl", ROWS)
    convert(source, out, tokenizer=write(tmp_path / "tokenizer.json", [settings]))
    convert(source, tmp_path / "plain", tokenizer=GPT2)
    assert read(out) == read(tmp_path / "plain")


def test_ends_are_chosen_or_refused(tmp_path, convert, out):
    source = write(tmp_path / "in.jsonl", [{"text": "a"}])
    renamed = write(tmp_path / "t.json", BYTE_TOKENIZER.read_bytes().replace(b"endoftext", b"x"))
    with pytest.raises(UsageError, match=r"--eos ID.*256 '<\|x\|>'"):
        convert(source, out, tokenizer=renamed)
    with pytest.raises(UsageError, match=r"--eos '0' is not a special token.*50256"):
        convert(source, out, tokenizer=GPT2, eos="0")
    convert(source, out, tokenizer=renamed, eos="None", bos="<|x|>")
    assert ids_of(out) == [[256, 97]]
    convert(source, tmp_path / "usual", tokenizer=BYTE_TOKENIZER)
    facts = about(tmp_path / "usual")["tokenizer"]
    assert about(out)["tokenizer"]["vocabulary"] == facts.pop("vocabulary") == "0a591ad6f58183d2"
    special = {"<|endoftext|>": 256}
    name = "byte-tokenizer.json"
    assert facts == {"name": name, "size": 257, "special": special, "bos": None, "eos": 256}


def test_a_resume_and_an_append_go_on_as_the_dataset_began(tmp_path, convert, out):
    source, more = write(tmp_path / "a.jsonl", ROWS * 5), write(tmp_path / "b.jsonl", ROWS[:2])
    settings = {"tokenizer": BYTE_TOKENIZER, "shard_size": 1024}
    convert(source, out, part=1, parts=2, eos="none", **settings)
    for path, append in (source, False), (source, False), (more, True):
        with pytest.raises(UsageError, match="begun with --eos none"):
            convert(path, out, eos="256", append=append, **settings)
        convert(path, out, append=append, **settings)
    assert ids_of(out) == [list(row["text"].encode()) for row in ROWS * 5 + ROWS[:2]]
    with pytest.raises(UsageError, match="unknown tokenizer"):
        convert(write(tmp_path / "c.jsonl", [{"input_ids": [1]}]), out, append=True)


def test_a_converted_mount_keeps_the_facts_that_still_hold(tmp_path, convert, mount, out):
    source = write(tmp_path / "in.jsonl", ROWS)
    convert(source, out, tokenizer=BYTE_TOKENIZER)
    top, facts = mount(out), about(out)["tokenizer"]
    no_ends = facts | {"eos": None}
    cut_one = "def f(r):\n    r['input_ids'][-1] -= len(r['input_ids']) == 1\n    return r"
    cases = [
        ("shuffled/seed=1", None, facts),
        ("", "f = lambda r: r | {'n': 1}", facts),
        ("", cut_one, no_ends),
        ("packed/length=64", None, no_ends),
        ("", "f = lambda r: {'ids': r['input_ids']}", None),
    ]
    for n, (path, code, expected) in enumerate(cases):
        convert(top / path, tmp_path / str(n), code=code)
        assert about(tmp_path / str(n))["tokenizer"] == expected
    convert(source, tmp_path / "gpt2", tokenizer=GPT2)
    with pytest.raises(DatasetError, match="differ in their tokenizers"):
        convert(top.path, mount(tmp_path / "gpt2").path, tmp_path / "mixed")
    with pytest.raises(DatasetError, match="different vocabularies"):
        convert(mount(out, tmp_path / "gpt2") / "shuffled/seed=1", tmp_path / "mixed")
