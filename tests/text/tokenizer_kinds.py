"""Small checkpoints with each kind of tokenizer. Nothing here uses the package."""

import json

from tests.models.folders import with_vocabulary

SPECIAL = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MARKERS = ["<think>", "</think>", "[TOOL]"]
WORDS = ["zebra", "\t\t"]
_MERGES = [
    "t h",
    "th e",
    "_ the",
    "_ a",
    "a n",
    "an d",
    "_ and",
    "e r",
    "u s",
    "us er",
    "_ _",
    "1 2",
]
_NAMED = {"bos_token": "<s>", "eos_token": "<|im_end|>"}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}


def _bpe(alphabet, space, **options):
    merges = [merge.replace("_", space).split(" ") for merge in _MERGES]
    words = [*SPECIAL[:4], *alphabet, *("".join(pair) for pair in merges)]
    vocabulary = {word: number for number, word in enumerate(words)}
    return {"type": "BPE", "vocab": vocabulary, "merges": merges, **options}


def byte_level(**options):
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = map(chr, [*printable, *range(256, 512 - len(printable))])
    steps = _BYTE_LEVEL | {"use_regex": True}
    return {"model": _bpe(alphabet, "Ġ", **options), "pre_tokenizer": steps, "decoder": steps}


def metaspace(scheme):
    """As Llama's. With no scheme, a normalizer adds the spaces, as in Llama 2's own file."""
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
    spec = {"model": _bpe(alphabet, "▁", unk_token="<unk>", byte_fallback=True, fuse_unk=True)}
    if scheme:
        spec["pre_tokenizer"] = _metaspace_step(scheme, split=False)
    else:
        steps = [{"type": "Prepend", "prepend": "▁"}, _replace(" ", "▁")]
        spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    decoders = [_replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip]
    bos, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"id": "A", "type_id": 0}
    return spec | {
        "decoder": {"type": "Sequence", "decoders": decoders},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, {"Sequence": text}],
            "pair": [bos, {"Sequence": text}, {"Sequence": text | {"id": "B"}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
    }


def gemma():
    """As Llama's, but with no space before a text."""
    spec = metaspace(None)
    spec["decoder"]["decoders"].pop()
    return spec | {"normalizer": _replace(" ", "▁")}


def unigram():
    """Its vocabulary holds the special tokens, which the model could spell its way to."""
    pieces = ["▁", "\n", "\t", *"é🙂", *map(chr, range(33, 127)), "▁the", "▁and", "user"]
    vocabulary = [[token, 0.0] for token in SPECIAL[:4]] + [[piece, -5.0] for piece in pieces]
    step = _metaspace_step("always", split=True)
    model = {"type": "Unigram", "unk_id": 0, "vocab": vocabulary}
    return {"model": model, "pre_tokenizer": step, "decoder": step}


def _metaspace_step(scheme, split):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


def _replace(old, new):
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _added(spec, **flags):
    """Every added token by its id. The first four are in the vocabulary too."""
    size, tokens = len(spec["model"]["vocab"]), [*SPECIAL, *MARKERS, *WORDS]
    if flags.get("rstrip"):
        tokens.remove("\t\t")  # releases of `tokenizers` disagree on which token gets the tabs
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        place if place < 4 else size + place - 4: {"content": text, "special": text in SPECIAL}
        | plain
        | (flags if text not in WORDS else {})
        for place, text in enumerate(tokens)
    }


def _with_json(spec, settings=None, in_json=None, **flags):
    """`tokenizer.json` lists the first `in_json` added tokens, and its config lists them all."""
    added = _added(spec, **flags)
    listed = [{"id": number, **token} for number, token in added.items()][:in_json]
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": added}
    return {
        "tokenizer.json": {"version": "1.0", "added_tokens": listed, **spec},
        "tokenizer_config.json": config | _NAMED | (settings or {}),
    }


def _plain(settings, table=True):
    model, added = byte_level()["model"], _added(byte_level())
    files = {
        "vocab.json": model["vocab"],
        "merges.txt": "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in model["merges"]),
    }
    if table:
        return files | {"tokenizer_config.json": {"added_tokens_decoder": added} | settings}
    return files | {
        "added_tokens.json": {token["content"]: i for i, token in added.items() if i >= 4},
        "tokenizer_config.json": settings | {"additional_special_tokens": SPECIAL},
    }


def _named_only():
    """The markers have no ids anywhere, and `special_tokens_map.json` overrules the config."""
    settings = {"eos_token": "</s>", "additional_special_tokens": ["<|im_start|>"]}
    files = _with_json(byte_level(), settings | {"tool_token": "[TOOL]"}, in_json=4)
    del files["tokenizer_config.json"]["added_tokens_decoder"]
    return files | {"special_tokens_map.json": {"eos_token": {"content": "<|im_end|>"}}}


_LLAMA, _GPT2 = {"tokenizer_class": "LlamaTokenizerFast"}, {"tokenizer_class": "GPT2Tokenizer"}
# The tiny checkpoint to use, and the tokenizer's files.
KINDS = {
    "byte-level": ("llama", _with_json(byte_level(ignore_merges=True), {"add_bos_token": True})),
    "markers in the config": ("llama", _with_json(byte_level(), in_json=4)),
    "markers by name": ("llama", _named_only()),
    "stripping tokens": ("llama", _with_json(byte_level(), lstrip=True, rstrip=True)),
    "whole-word tokens": ("llama", _with_json(byte_level(), single_word=True)),
    "prefix space": ("gpt2", _with_json(byte_level(), _GPT2 | {"add_prefix_space": True})),
    "plain files": ("gpt2", _plain({})),
    "plain, framed": ("opt", _plain(_NAMED | {"add_bos_token": True, "add_eos_token": True})),
    "plain, Qwen": ("qwen2", _plain({"eos_token": "<|im_end|>"}, table=False)),
    "metaspace, first": ("llama", _with_json(metaspace("first"))),
    "metaspace, always": ("llama", _with_json(metaspace("always"), in_json=4)),
    "normalizer": ("mistral", _with_json(metaspace(None), _LLAMA | {"legacy": False})),
    "normalized tokens": ("llama", _with_json(metaspace(None), normalized=True)),
    "Llama": ("llama", _with_json(metaspace(None), _LLAMA | {"legacy": False})),
    "Llama, legacy": ("llama", _with_json(metaspace("first"), _LLAMA | {"legacy": True})),
    "Llama, no space": ("llama", _with_json(metaspace(None), _LLAMA | {"add_prefix_space": False})),
    "Gemma": ("gemma3", _with_json(gemma(), {"tokenizer_class": "GemmaTokenizer"})),
    "unigram": ("llama", _with_json(unigram())),
}


def write(kind, folder, **settings):
    """Makes the checkpoint, with further `settings` in its `tokenizer_config.json`."""
    name, files = KINDS[kind]
    with_vocabulary(name, folder, 400, bos_token_id=None, eos_token_id=None)
    for file, content in files.items():
        content = content | settings if file == "tokenizer_config.json" else content
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / file).write_text(text, encoding="utf-8")
    return folder
