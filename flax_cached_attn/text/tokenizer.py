"""A checkpoint's tokenizer, from `tokenizer.json` or from `vocab.json` and `merges.txt`."""

import json
from collections.abc import Sequence
from typing import Any

from flax_cached_attn._extras import require
from flax_cached_attn.errors import CheckpointError
from flax_cached_attn.models.source import Source

_NAMED = ("bos_token", "eos_token", "unk_token", "pad_token")
_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
# Qwen's vocabulary was learned on text split in this way, which its two plain files do not say.
_QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Tokenizer:
    """The little that we need of the `tokenizers` package, before and after its release 1.0.

    Attributes:
        settings: `tokenizer_config.json`.
        named: The text of `bos_token` and the like.
        special: The ids of control tokens, by their text.
    """

    def __init__(self, source: Source, model_type: str) -> None:
        self.settings = source.json("special_tokens_map.json", optional=True)
        self.settings |= source.json("tokenizer_config.json", optional=True)
        self.named = {
            name: _text(self.settings[name]) for name in _NAMED if self.settings.get(name)
        }
        tokenizers = require("tokenizers")
        try:
            if source.has("tokenizer.json"):
                spec = source.json("tokenizer.json")
            else:
                spec = self._from_plain_files(source, qwen=model_type.startswith("qwen"))
            # Left over from training, these would cut or pad prompts in silence.
            spec |= {"truncation": None, "padding": None}
            built = tokenizers.Tokenizer.from_str(json.dumps(spec))
            self._compiled = hasattr(built, "compile")
            self._tokenizer = built.compile() if self._compiled else built
        except CheckpointError:
            raise
        except Exception as error:  # the package raises plain `Exception`
            raise CheckpointError(
                f"The tokenizer of '{source.name}' is damaged: {error}"
            ) from error
        added = spec.get("added_tokens") or ()
        self.special = {token["content"]: token["id"] for token in added if token["special"]}

    def encode(self, text: str, *, framed: bool = True, literal: bool = False) -> list[int]:
        """`framed` adds what the model expects around a text; `literal` finds no control tokens."""
        try:
            text.encode()
        except UnicodeError:
            raise ValueError(f"The text is not valid Unicode: {text!a:.60}") from None
        if self._compiled:
            options = {"encode_special_tokens": literal}
        else:
            options, self._tokenizer.encode_special_tokens = {}, literal
        ids = list(self._tokenizer.encode(text, add_special_tokens=framed, **options).ids)
        if framed and self.settings.get("add_bos_token") and "bos_token" in self.named:
            bos = self.id_of(self.named["bos_token"])
            if bos is not None and not self._tokenizer.encode("").ids:
                ids.insert(0, bos)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        """Control tokens, and ids that only pad the model's vocabulary, give no text."""
        known = [i for i in map(int, ids) if self._tokenizer.id_to_token(i) is not None]
        return self._tokenizer.decode(known, skip_special_tokens=True)

    def id_of(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    def _from_plain_files(self, source: Source, qwen: bool) -> dict[str, Any]:
        if not (source.has("vocab.json") and source.has("merges.txt")):
            raise CheckpointError(
                f"'{source.name}' has neither tokenizer.json nor vocab.json with merges.txt. "
                "transformers' `AutoTokenizer` writes tokenizer.json with `save_pretrained`."
            )
        vocabulary = source.json("vocab.json")
        lines = (line.strip(" \t") for line in source.text("merges.txt").split("\n"))
        merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
        prefix_space = bool(self.settings.get("add_prefix_space"))
        byte_level = {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": True}
        split = {"type": "Split", "pattern": {"Regex": _QWEN_SPLIT}, "behavior": "Isolated"}
        steps = [split | {"invert": False}] * qwen + [byte_level | {"use_regex": not qwen}]
        return {
            "version": "1.0",
            "added_tokens": self._added_tokens(source, vocabulary),
            "normalizer": {"type": "NFC"} if qwen else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "post_processor": None,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
        }

    def _added_tokens(self, source: Source, vocabulary: dict[str, int]) -> list[dict[str, Any]]:
        later = source.json("added_tokens.json", optional=True)
        ids = vocabulary | later
        listed = self.settings.get("additional_special_tokens") or self.settings.get(
            "extra_special_tokens"
        )
        special = {*self.named.values(), *map(_text, listed or ()), "<|endoftext|>"} & ids.keys()
        tokens = {
            ids[text]: {"content": text, "special": text in special} for text in {*later, *special}
        }
        tokens |= {
            int(i): token for i, token in self.settings.get("added_tokens_decoder", {}).items()
        }
        return [
            {"id": i, "special": False, **_FLAGS, **token} for i, token in sorted(tokens.items())
        ]


def _text(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token
