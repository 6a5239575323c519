"""The content of a tiny `tokenizer.json`."""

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
