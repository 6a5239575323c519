"""The manual's two recipes run as they are written, from raw records to a model's loss."""

import json
import subprocess

import pytest

from tests.convert.datasets import GPT2, SMOL, write
from tests.rig.command import MDSFS
from tests.rig.docs import code_blocks
from tests.rig.environment import TOOLS, environment_with
from tests.rig.mounts import unmount_lazily
from tests.rig.needs import need

TEXTS = [f"Document {n} " + "goes on. " * (n % 30) for n in range(80)]
CHATS = [[(f"What is {n}+{k}?", f"It is {n + k}.") for k in range(n % 3 + 1)] for n in range(40)]
TRAIN = """
    import itertools, json, sys, tokenizers, transformers

    config = transformers.LlamaConfig(
        vocab_size=50257, hidden_size=8, intermediate_size=8, num_hidden_layers=1,
        num_attention_heads=1, use_cache=False,
    )
    llama, found = transformers.LlamaForCausalLM(config), []

    def model(**batch):
        batches.append(batch)
        return llama(**batch)

    for folder, tokenizer, code in json.loads(sys.argv[1]):
        batches, decode = [], tokenizers.Tokenizer.from_file(tokenizer).decode
        exec(code.replace("mount/", f"{folder}/mount/").replace("=4096", "=256"))
        key = "labels" if "chat" in folder else "input_ids"
        rows = [row for batch in batches for row in batch[key].tolist()]
        runs = [list(r) for row in rows for k, r in itertools.groupby(row, (0).__le__) if k]
        found.append([decode(run, skip_special_tokens=False) for run in runs])
    assert llama.lm_head.weight.grad.isfinite().all()
    print(json.dumps(found))
"""


@pytest.fixture
def follow(tmp_path):
    need("fuse")
    need(SMOL.exists(), "tokenizers from the Hub: run scripts/setup --all")
    environment = {"PATH": f"{MDSFS.parent}:/usr/bin:/bin", "PYTHONPATH": TOOLS / "transformers-5"}

    def run(folder, page, heading, model, tokenizer):
        (commands,) = code_blocks(f"docs/{page}.md", "sh", heading)
        # Tests have no network, so the model's name is a folder.
        (folder / model).parent.mkdir()
        (folder / model).symlink_to(tokenizer.parent)
        subprocess.run(
            ["sh", "-ec", commands], cwd=folder, env=environment_with(environment), check=True
        )
        return [str(folder), str(tokenizer), *code_blocks(f"docs/{page}.md", "python", heading)]

    yield run
    for point in tmp_path.glob("*/mount"):
        unmount_lazily(point)


def test_text_and_conversations_reach_a_model_with_no_id_typed(tmp_path, follow, peers):
    write(tmp_path / "text/raw/a.jsonl", [{"text": text} for text in TEXTS])
    roles = "user", "assistant"
    conversations = [
        [
            {"role": role, "content": text}
            for pair in chat
            for role, text in zip(roles, pair, strict=True)
        ]
        for chat in CHATS
    ]
    write(tmp_path / "chat/chats.jsonl", [{"messages": messages} for messages in conversations])
    smol = "HuggingFaceTB/SmolLM2-135M-Instruct"
    recipes = [
        follow(
            tmp_path / "text", "pretraining", "From text to batches", "openai-community/gpt2", GPT2
        ),
        follow(tmp_path / "chat", "fine-tuning", "From conversations to batches", smol, SMOL),
    ]
    rows, learnt = peers.json(TRAIN, json.dumps(recipes))
    end = "<|endoftext|>"
    stream = end.join(TEXTS) + end * 256
    in_order = "".join(sorted(rows, key=stream.index))
    assert in_order.removesuffix(end * (in_order.count(end) - len(TEXTS))) == end.join(TEXTS) + end
    assert sorted(learnt) == sorted(f"{answer}<|im_end|>" for chat in CHATS for _, answer in chat)
