"""`HarnessModel`: a `TextModel` as a model of lm-evaluation-harness."""

import collections
import contextlib
import hashlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from flax_cached_attn.core.checks import count
from flax_cached_attn.core.extras import require
from flax_cached_attn.generation.options import Keywords
from flax_cached_attn.model.protocol import Method
from flax_cached_attn.models.encoder_decoder import EncoderDecoder
from flax_cached_attn.text import scoring
from flax_cached_attn.text.chat import Messages, render_chat
from flax_cached_attn.text.model import TextModel
from flax_cached_attn.text.scoring import Pair
from flax_cached_attn.text.tokenizer import Encoded

require("lm_eval", "The harness's tasks", "evaluation")

from lm_eval import utils  # noqa: E402
from lm_eval.api.instance import Instance  # noqa: E402
from lm_eval.api.model import TemplateLM  # noqa: E402
from lm_eval.models import utils as model_utils  # noqa: E402
from tqdm import tqdm  # noqa: E402

__all__ = ["HarnessModel"]

# The harness's own default, for a model that has no limit.
_DEFAULT_LENGTH = 2048
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_LOG = logging.getLogger(__name__)

# A request's context and continuation as texts, and then as ids. A window of a rolling
# log-likelihood has no texts.
Request = tuple[tuple[str, str] | None, list[int], list[int]]


class HarnessModel(TemplateLM):
    """Pass it as `model` to `lm_eval.simple_evaluate`. It answers as the harness's `hf` model does.

    Args:
        text_model: From `TextModel.load` or `TextModel.wrap`.
        max_length: The most tokens that the model is shown. Longer contexts lose their start, and
            perplexity is measured in windows of this length. `None`: the model's limit, or 2,048.
        method: As for `generate`.
        model_kwargs: As for `generate`.
        check_model: As for `generate`.
    """

    def __init__(
        self,
        text_model: TextModel,
        *,
        max_length: int | None = None,
        method: Method = None,
        model_kwargs: Keywords = None,
        check_model: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(text_model, TextModel):
            raise TypeError(
                f"`HarnessModel` takes a `TextModel`, got {type(text_model).__name__}. Make one "
                "with `TextModel.load(name)` or `TextModel.wrap(model, variables, tokenizer)`."
            )
        self.text_model = text_model
        self.backend = "seq2seq" if isinstance(text_model.model, EncoderDecoder) else "causal"
        self._options = {"method": method, "model_kwargs": model_kwargs, "check_model": check_model}
        limit = text_model._context_length(self._options)
        if max_length is None:
            max_length = limit or _DEFAULT_LENGTH
        self.max_length = count("max_length", max_length)
        if limit is not None and self.max_length > limit:
            raise ValueError(
                f"`max_length` is {max_length}, but the model has {limit} positions. Pass at most "
                "that, or leave it out."
            )

    @property
    def eot_token_id(self) -> int:
        return next(iter(self.text_model._ids_of("eos_token")), self.prefix_token_id)

    @property
    def prefix_token_id(self) -> int:
        return scoring.start_id(self.text_model)

    @property
    def tokenizer_name(self) -> str:
        """The harness files the prompts that it has made with a chat template under this name."""
        content = repr((self.text_model.chat_template, self.text_model._tokenizer.named))
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is None:
            return scoring.encode(self.text_model, string)
        return self.text_model._tokenizer.encode(string, framed=add_special_tokens)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise ValueError(
                "Pass `apply_chat_template=True`, and assign the template that you want to the "
                "text model's `chat_template`."
            )
        return self.text_model._template({}) if chat_template else None

    def apply_chat_template(
        self, chat_history: Messages, add_generation_prompt: bool = True
    ) -> str:
        text, variables = self.text_model, {"continue_final_message": not add_generation_prompt}
        chat = render_chat(text._template({}), text._tokenizer, chat_history, variables)
        return chat.mask.undo(chat.text)

    def loglikelihood_rolling(
        self, requests: Sequence[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        owners, windows = list[int](), list[Request]()
        for number, request in enumerate(requests):
            ids, start = self.tok_encode(*request.args), self.prefix_token_id
            for window in utils.get_rolling_token_windows(ids, start, self.max_length, 1):
                context, continuation = utils.make_disjoint_window(window)
                owners.append(number)
                windows.append((None, context, continuation))
        totals = [0.0] * len(requests)
        results = self._loglikelihood_tokens(windows, disable_tqdm)
        for number, (logprob, _) in zip(owners, results, strict=True):
            totals[number] += logprob
        return totals

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        with_equal_settings = collections.defaultdict[str, list[int]](list)
        for number, request in enumerate(requests):
            with_equal_settings[repr(request.args[1])].append(number)
        answers = [""] * len(requests)
        with _progress("generate_until", len(requests), disable_tqdm) as bar:
            for numbers in with_equal_settings.values():
                contexts = [requests[number].args[0] for number in numbers]
                for place, answer in self._generate(contexts, requests[numbers[0]].args[1]):
                    number = numbers[place]
                    answers[number] = answer
                    self.cache_hook.add_partial("generate_until", requests[number].args, answer)
                    bar.update()
        return answers

    def _loglikelihood_tokens(
        self, requests: Sequence[Request], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        pairs = [self._fitted(*request) for request in requests]
        self._report_cuts([request[1] for request in requests], [pair.context for pair in pairs])
        results = [(0.0, False)] * len(pairs)
        with _progress("loglikelihood", len(pairs), disable_tqdm) as bar:
            for numbers, scores in scoring.scored_in_groups(self.text_model, pairs, self._options):
                totals = np.asarray(scores.logprobs, np.float64).sum(-1).tolist()
                if np.isnan(totals).any():  # The harness would pick such a choice, and go on.
                    raise FloatingPointError(
                        "The model's logits are not finite, so it cannot be evaluated. Check its "
                        "weights for NaN, or compute in float32."
                    )
                for number, total, is_greedy in zip(numbers, totals, scores.is_greedy, strict=True):
                    results[number] = total, bool(is_greedy)
                    if (texts := requests[number][0]) is not None:
                        self.cache_hook.add_partial("loglikelihood", texts, results[number])
                bar.update(len(numbers))
        return results

    def _fitted(
        self, texts: tuple[str, str] | None, context: list[int], continuation: list[int]
    ) -> Pair:
        """The pair, with as much of the context's end as `max_length` leaves room for."""
        if len(continuation) > self.max_length:
            raise ValueError(
                f"A continuation has {len(continuation)} tokens, and `max_length` is "
                f"{self.max_length}. This task needs a model with a longer context."
            )
        # The continuation's last token is never fed, and an encoder has room of its own.
        room = self.max_length - (max(len(continuation) - 1, 0) if self.backend == "causal" else 0)
        pair = Pair(context[-room:] or [self.prefix_token_id], continuation)
        return scoring.checked_split(pair, *texts) if texts else pair

    def _generate(
        self, contexts: Sequence[str], settings: Mapping[str, Any]
    ) -> Iterator[tuple[int, str]]:
        """Yields the number of each context with its answer, as soon as the answer has ended."""
        text, options = self.text_model, _generation_options(settings)
        new = options["max_new_tokens"]
        room = self.max_length - (new if self.backend == "causal" else 0)
        if room < 1:
            raise ValueError(
                f"The task generates up to {new} tokens, which leaves no room for its prompts "
                f"within a `max_length` of {self.max_length}. Raise that, or pass a smaller "
                "`max_gen_toks` in the harness's `gen_kwargs`."
            )
        whole = [self.tok_encode(context) for context in contexts]
        prompts = [Encoded(x, ids[-room:]) for x, ids in zip(contexts, whole, strict=True)]
        self._report_cuts(whole, [prompt.ids for prompt in prompts])

        completions, steps = text._start(prompts, options | self._options, streamed=False)
        numbers = {completion: number for number, completion in enumerate(completions)}
        with contextlib.closing(steps):
            for completion, _ in steps:
                if completion.error:
                    raise completion.error
                if completion.finish_reason is not None:
                    # The harness decodes an answer without its prompt, which can drop a space.
                    ids = [i for i in completion.tokens if i not in completion.eos_ids]
                    answer = model_utils.postprocess_generated_text(
                        text.decode(ids), options["stop"], None
                    )
                    yield numbers[completion], answer

    def _report_cuts(self, whole: Sequence[list[int]], kept: Sequence[list[int]]) -> None:
        if cut := sum(len(x) > len(y) for x, y in zip(whole, kept, strict=True)):
            message = "%d of %d contexts lose their start, to fit a `max_length` of %d."
            _LOG.warning(message, cut, len(whole), self.max_length)


def _generation_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `TextModel.generate` for a task's `generation_kwargs`."""
    given = dict(model_utils.normalize_gen_kwargs(dict(settings)))
    options = {
        "max_new_tokens": given.pop("max_gen_toks"),
        "stop": [stop for stop in given.pop("until") if stop],
    }
    sampling = {name: given.pop(name) for name in _SAMPLING if name in given}
    if given.pop("do_sample"):
        # The harness seeds NumPy's global generator with its `numpy_random_seed`.
        key = jax.random.key(np.random.randint(2**31))
        options |= {"temperature": 1.0, "key": key} | sampling
    for name, value in given.items():
        if name in ("repetition_penalty", "no_repeat_ngram_size", "min_new_tokens"):
            options[name] = value
        elif (name, value) != ("num_beams", 1):
            raise ValueError(
                f"The task generates with `{name}={value!r}`, which `HarnessModel` cannot apply. "
                "Remove it from the task's `generation_kwargs`."
            )
    return options


def _progress(kind: str, total: int, is_hidden: bool) -> tqdm:
    """A bar like those of the harness's own models, which also appears in a log."""
    hidden = {"disable": True} if is_hidden else {}  # Otherwise `TQDM_DISABLE` decides.
    return tqdm(total=total, desc=f"Running {kind} requests", **hidden)
