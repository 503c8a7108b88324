"""Gathers what a checkpoint's tokenizer files say, with the precedence that transformers gives."""

import os
from collections.abc import Mapping
from typing import Any

from flax_cached_attn.errors import CheckpointError
from flax_cached_attn.models.source import Source

# A tokenizer in the form of `tokenizer.json`.
Spec = dict[str, Any]

_END = "<|endoftext|>"
# The tokens that each of transformers' classes assumes when its config names none.
_DEFAULT_TOKENS: dict[str, dict[str, str]] = {
    "GPT2Tokenizer": {"bos_token": _END, "eos_token": _END, "unk_token": _END},
    "Qwen2Tokenizer": {"eos_token": _END, "unk_token": _END, "pad_token": _END},
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "T5Tokenizer": {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"},
    "GemmaTokenizer": {
        f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")
    },
}
_DEFAULT_CLASSES = {
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer"),
    "gpt2": "GPT2Tokenizer",
    "opt": "GPT2Tokenizer",
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
    "t5": "T5Tokenizer",
}
# In the order in which those that the vocabulary lacks are given ids.
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
# The `tokenizers` package may allocate a table as long as the largest id.
_MOST_IDS = 2**24
# Without merges, a vocabulary can use only its 256 bytes and its added tokens.
_MOST_WITHOUT_MERGES = 2000
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Qwen's vocabulary was learned on text split in this way, which its two plain files do not say.
_QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class TokenizerFiles:
    """A checkpoint's tokenizer, before it is built.

    Attributes:
        settings: `tokenizer_config.json`, with `special_tokens_map.json` where that counts.
        spec: `tokenizer.json` or its equivalent, with every added token of the other files.
        named: The text of `bos_token` and the like.
        declared_ids: The id that the files state for each added token, if they state one.
        plain: Whether there is no `tokenizer.json`, whose post-processor would add BOS and EOS.
    """

    def __init__(self, source: Source, model_type: str) -> None:
        source.require_known("tokenizer_config.json")
        self.settings = source.json("tokenizer_config.json", optional=True)
        # Since transformers began to write this table, two older files count for nothing.
        has_table = "added_tokens_decoder" in self.settings
        if not has_table:
            self.settings |= source.json("special_tokens_map.json", optional=True)
        kind = _class_name(self.settings, model_type)

        self.plain = not source.has("tokenizer.json")
        if self.plain:
            self.spec = _from_plain_files(source, qwen=kind == "Qwen2Tokenizer")
        else:
            self.spec = source.json("tokenizer.json")
        # Left over from training, these would cut or pad prompts in silence.
        self.spec |= {"truncation": None, "padding": None}
        if "dropout" in self.spec["model"]:
            self.spec["model"]["dropout"] = None
        self._apply_spacing(kind)

        roles = self._roles(kind)
        if not has_table and "eos_token" not in roles:
            source.require_known("special_tokens_map.json")
        self.named = {role: _text(token) for role, token in roles.items()}
        later = {} if has_table else source.json("added_tokens.json", optional=True)
        self._add_tokens(later, roles)
        if isinstance(vocabulary := self.spec["model"]["vocab"], dict):
            _check_ids(vocabulary)

    def _roles(self, kind: str) -> dict[str, Any]:
        """Each token that has a name, as text or as a table of flags."""
        vocabulary = self.spec["model"]["vocab"]
        known = {token["content"] for token in self.spec.get("added_tokens") or ()}
        known.update(vocabulary if isinstance(vocabulary, dict) else (row[0] for row in vocabulary))
        defaults = _DEFAULT_TOKENS.get(kind, _DEFAULT_TOKENS["GPT2Tokenizer"] if self.plain else {})
        roles: dict[str, Any] = dict.fromkeys(_ROLES)
        roles |= {role: text for role, text in defaults.items() if text in known}
        roles |= {key: value for key, value in self.settings.items() if key.endswith("_token")}
        if isinstance(extra := self.settings.get("extra_special_tokens"), dict):
            roles |= extra
        return {
            role: token for role, token in roles.items() if token and isinstance(token, str | dict)
        }

    def _add_tokens(self, later: Mapping[str, int], roles: Mapping[str, Any]) -> None:
        """Puts in the spec the tokens that only the other files list."""
        listed = self.settings.get("extra_special_tokens")
        if not listed or isinstance(listed, dict):
            listed = self.settings.get("additional_special_tokens") or ()
        special = [*roles.values(), *listed]
        special_texts = set(map(_text, special))

        numbered: list[dict[str, Any]] = [
            {"id": number, "content": text, "special": text in special_texts}
            for text, number in later.items()
        ]
        numbered += self.spec.get("added_tokens") or ()
        table = self.settings.get("added_tokens_decoder") or {}
        numbered += [token | {"id": int(number)} for number, token in table.items()]
        tokens = {token["content"]: token for token in numbered}
        self.declared_ids = {text: token["id"] for text, token in tokens.items()}
        _check_ids(self.declared_ids)

        ordered = dict(sorted(tokens.items(), key=lambda item: item[1]["id"]))
        for token in special:
            flags = token if isinstance(token, dict) else {}
            ordered.setdefault(_text(token), flags | {"content": _text(token), "special": True})
        # The library gives the ids: a token's own if the vocabulary has it, or else the next.
        self.spec["added_tokens"] = []
        first_free = max(self.declared_ids.values(), default=0) + len(self.spec["model"]["vocab"])
        for place, (text, token) in enumerate(ordered.items()):
            token = {"normalized": not token.get("special")} | token
            flags = {flag: bool(token.get(flag)) for flag in _FLAGS}
            number = token.get("id", first_free + place)
            self.spec["added_tokens"].append({"id": number, "content": text, **flags})

    def _apply_spacing(self, kind: str) -> None:
        """Honours `add_prefix_space` and `legacy`, which may be newer than `tokenizer.json`."""
        prefix_space = self.settings.get("add_prefix_space")
        splitter = self.spec.get("pre_tokenizer") or {}
        steps = splitter.get("pretokenizers") or [splitter]
        byte_level = [step for step in steps if step.get("type") == "ByteLevel"]
        if self.plain or kind in ("GPT2Tokenizer", "Qwen2Tokenizer"):
            for step in byte_level:
                step["add_prefix_space"] = bool(prefix_space)
        elif kind == "LlamaTokenizer" and not byte_level and self.spec["version"] == "1.0":
            legacy = bool(self.settings.get("legacy"))
            self.spec |= _metaspace(prefix_space is None or bool(prefix_space), legacy)
        elif kind == "T5Tokenizer" and self.spec["version"] == "1.0":
            spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
            steps = [{"type": "WhitespaceSplit"}, spaces]
            self.spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
            self.spec["decoder"] = spaces


class _InMemory(Source):
    """A `tokenizers.Tokenizer`, as a checkpoint whose only file is `tokenizer.json`."""

    def __init__(self, tokenizer: Any) -> None:
        self.name, self._json = "the given tokenizer", tokenizer.to_str()

    def has(self, file: str) -> bool:
        return file == "tokenizer.json"

    def is_unknown(self, file: str) -> bool:
        return False

    def files(self, subfolder: str = "") -> list[str]:
        return [] if subfolder else ["tokenizer.json"]

    def text(self, file: str) -> str:
        return self._json


def has_tokenizer(source: Source) -> bool:
    return source.has("tokenizer_config.json") or source.has("tokenizer.json")


def source_of(tokenizer: Any) -> Source:
    """The files of the tokenizer that `TextModel.wrap` was given."""
    if isinstance(tokenizer, str | os.PathLike):
        if os.path.isfile(tokenizer):
            raise CheckpointError(
                f"'{tokenizer}' is a file. Name its folder, or pass "
                "`tokenizers.Tokenizer.from_file(file)`."
            )
        return Source(tokenizer, None)
    if not hasattr(tokenizer, "to_str"):
        raise TypeError(
            "`tokenizer` must be a hub name, a folder or a `tokenizers.Tokenizer`; got "
            f"{tokenizer!r:.60}. For one from transformers, name the folder of `save_pretrained`."
        )
    return _InMemory(tokenizer)


def _check_ids(ids: Mapping[str, Any]) -> None:
    for text, number in ids.items():
        if type(number) is not int or not 0 <= number < _MOST_IDS:
            raise ValueError(
                f"the id of {text!r:.40} is {number!r:.40}, not a whole number below {_MOST_IDS:,}"
            )


def _class_name(settings: Mapping[str, Any], model_type: str) -> str:
    """The class whose conventions transformers follows; empty for none in particular."""
    if model_type in ("mistral", "gpt_bigcode") and settings.get("tokenizer_class"):
        return ""
    if model_type == "qwen2":
        return "Qwen2Tokenizer"
    given = settings.get("tokenizer_class") or _DEFAULT_CLASSES.get(model_type, "")
    return given.removesuffix("Fast")


def _metaspace(prefix_space: bool, legacy: bool) -> Spec:
    """SentencePiece's handling of spaces. With `legacy`, one is added after each added token."""
    scheme = "never" if not prefix_space else "always" if legacy else "first"
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if prefix_space:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    splitter = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return {
        "normalizer": None,
        "pre_tokenizer": splitter,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _from_plain_files(source: Source, qwen: bool) -> Spec:
    if not (source.has("vocab.json") and source.has("merges.txt")):
        source.require_known("tokenizer.json", "vocab.json", "merges.txt")
        raise CheckpointError(
            f"'{source.name}' has neither tokenizer.json nor vocab.json with merges.txt. "
            "transformers' `AutoTokenizer` writes tokenizer.json with `save_pretrained`."
        )
    lines = (line.strip(" \t") for line in source.text("merges.txt").split("\n"))
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    vocabulary = source.json("vocab.json")
    if not merges and len(vocabulary) > _MOST_WITHOUT_MERGES:
        raise ValueError("merges.txt is empty")
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    steps = [byte_level | {"use_regex": not qwen}]
    if qwen:
        split = {"type": "Split", "pattern": {"Regex": _QWEN_SPLIT}, "behavior": "Isolated"}
        steps.insert(0, split | {"invert": False})
    return {
        "version": "1.0",
        "normalizer": {"type": "NFC"} if qwen else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    }


def _text(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token
