"""A checkpoint's tokenizer, from `tokenizer.json` or from `vocab.json` and `merges.txt`."""

import functools
import json
import re
import secrets
from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

from flax_cached_attn.core.extras import require
from flax_cached_attn.errors import CheckpointError
from flax_cached_attn.models.source import Source
from flax_cached_attn.text.tokenizer_files import Spec, TokenizerFiles


class Encoded(str):
    """A prompt that is tokenised already. Its `ids` may be only the end of its text."""

    ids: list[int]

    def __new__(cls, text: str, ids: list[int]) -> Self:
        prompt = super().__new__(cls, text)
        prompt.ids = ids
        return prompt


class Tokenizer:
    """The little that we need of the `tokenizers` package, before and after its release 1.0.

    Attributes:
        settings: `tokenizer_config.json`.
        named: The text of `bos_token` and the like.
        added: The entry in `tokenizer.json` of each added token, by its text.
        special: The text of the tokens that decoding leaves out, by their ids.
        unknown_ids: The id that stands for text outside the vocabulary, if there is one.
        decoder: The `decoder` of `tokenizer.json`.
    """

    def __init__(self, source: Source, model_type: str) -> None:
        require("tokenizers")
        try:
            files = TokenizerFiles(source, model_type)
            self._json = json.dumps(files.spec)
            self._tokenizer = _build(self._json)
            self._tokenizer.encode("")  # older releases check a post-processor only when it runs
        except (CheckpointError, OSError, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # the package raises plain `Exception`, or panics
            cause = f"it lacks the entry {error}" if isinstance(error, KeyError) else error
            raise CheckpointError(
                f"The tokenizer of '{source.name}' is damaged: {cause}. Download it again."
            ) from error
        self.settings, self.named = files.settings, files.named
        self.added = {token["content"]: token for token in files.spec["added_tokens"]}
        # `token_to_id` misses a normalized token in some releases.
        vocabulary = self.vocabulary()
        self._added_ids = {text: vocabulary[text] for text in self.added if text in vocabulary}
        self.special = {
            i: text for text, i in self._added_ids.items() if self.added[text]["special"]
        }
        model, self.decoder = files.spec["model"], files.spec.get("decoder")
        # `tokenizers` ignores whichever of these two its kind of model does not use.
        unknown = model.get("unk_id", vocabulary.get(str(model.get("unk_token") or "")))
        self.unknown_ids = {unknown} if isinstance(unknown, int) else set()
        self._before, self._after = (
            self._framing(role) if files.plain else [] for role in ("bos_token", "eos_token")
        )
        self._renamed = functools.lru_cache(maxsize=1)(functools.partial(_renamed, self._json))
        for text, declared in files.declared_ids.items():
            if self.id_of(text) != declared:
                raise CheckpointError(
                    f"The tokenizer files of '{source.name}' list {text!r} as id {declared}, but "
                    f"its place in the vocabulary makes it {self.id_of(text)}. Check that the "
                    "files belong together, and give the token one id in all of them."
                )

    def encode(self, text: str, *, framed: bool = True) -> list[int]:
        """`framed` adds what the model expects around a text, such as a BOS."""
        ids = _encode(
            self._tokenizer, text, framed, bool(self.settings.get("split_special_tokens"))
        )
        return self._before + ids + self._after if framed else ids

    def encode_literally(self, text: str) -> list[int]:
        """With no BOS, and with a special token as the characters that spell it."""
        return _encode(self._tokenizer, text, literal=True)

    def encode_masked(
        self, text: str, controls: Collection[str], unmask: Callable[[str], str]
    ) -> list[int]:
        """The ids of `unmask(text)`, in which only the control tokens of `text` itself count.

        The text is encoded in one piece, because the ids of a part can depend on where it stands.
        """
        if unmask(text) == text:
            return _encode(self._tokenizer, text)
        tokenizer, aliases = self._renamed(frozenset(controls))
        longest_first = sorted(self.added, key=len, reverse=True)
        # Text is at the even places, and added tokens are at the odd ones.
        parts = re.split(f"({'|'.join(map(re.escape, longest_first))})", text)
        parts[::2] = map(unmask, parts[::2])
        renamed = list(parts)
        for place in range(1, len(parts), 2):
            if parts[place] in aliases and self._is_matched(parts, place):
                renamed[place] = aliases[parts[place]]
        return _encode(tokenizer, "".join(renamed))

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        """Ids that only pad the model's vocabulary give no text."""
        known = [i for i in map(int, ids) if i >= 0 and self._tokenizer.id_to_token(i) is not None]
        shown = [i for i in known if not (skip_special_tokens and i in self.special)]
        return self._tokenizer.decode(shown, skip_special_tokens=False)

    def id_of(self, token: str) -> int | None:
        """The id of an added token, which every named one is."""
        return self._added_ids.get(token)

    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    def _framing(self, role: str) -> list[int]:
        if self.settings.get(f"add_{role}") and role in self.named:
            return [self._added_ids[self.named[role]]]
        return []

    def _is_matched(self, parts: Sequence[str], place: int) -> bool:
        """Whether an added token counts between its neighbours, which two flags can prevent."""
        token = parts[place]
        if not (self.added[token]["normalized"] or self.added[token]["single_word"]):
            return True
        before = parts[place - 1][-1:] or "".join(parts[max(place - 2, 0) : place])
        after = "".join(parts[place + 1 : place + 3])[:1]
        with_it, without = (
            _encode(self._tokenizer, text).count(self._added_ids[token])
            for text in (before + token + after, before)
        )
        return with_it > without


def _build(spec_json: str) -> Any:
    built = require("tokenizers").Tokenizer.from_str(spec_json)
    return built.compile() if hasattr(built, "compile") else built


def _encode(tokenizer: Any, text: str, framed: bool = False, literal: bool = False) -> list[int]:
    """With `literal`, special tokens are encoded as the characters that spell them."""
    try:
        text.encode()
    except UnicodeError:
        raise ValueError(f"The text is not valid Unicode: {text!a:.60}") from None
    options = {}
    if hasattr(tokenizer, "encode_special_tokens"):
        tokenizer.encode_special_tokens = literal
    else:
        options["encode_special_tokens"] = literal
    return list(tokenizer.encode(text, add_special_tokens=framed, **options).ids)


def _renamed(spec_json: str, controls: frozenset[str]) -> tuple[Any, dict[str, str]]:
    """A tokenizer in which each control token keeps its id but has a name that nobody can guess."""
    spec: Spec = json.loads(spec_json)
    secret = secrets.token_hex(16)
    aliases = {text: f"<{secret}{number}>" for number, text in enumerate(controls)}
    spec["post_processor"] = None
    if "role_to_token" in spec:
        spec["role_to_token"] = None
    for token in spec["added_tokens"]:
        if token["content"] in aliases:
            token |= {"content": aliases[token["content"]], "single_word": False}

    # The vocabulary must forget the old names too, or the model could spell its way to their ids.
    model = spec["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {aliases.get(text, text): i for text, i in model["vocab"].items()}
    else:
        model["vocab"] = [[aliases.get(text, text), score] for text, score in model["vocab"]]
    if model.get("unk_token") in aliases:
        model["unk_token"] = aliases[model["unk_token"]]
    if "merges" in model:
        pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
        model["merges"] = [pair for pair in pairs if controls.isdisjoint([*pair, "".join(pair)])]
    return _build(json.dumps(spec)), aliases
