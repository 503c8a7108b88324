"""`--jsonl`: answers each line of a file with a line of JSON, in order and in bounded memory."""

import collections
import dataclasses
import difflib
import io
import json
import math
import queue
import re
import sys
import threading
import time
from pathlib import Path
from typing import Any

import jax

from flax_cached_attn.cli import console
from flax_cached_attn.cli.console import say
from flax_cached_attn.cli.conversation import COMPILING, counted
from flax_cached_attn.decoding.result import FinishReason
from flax_cached_attn.sampling.row_options import NUMBERS
from flax_cached_attn.text import grammars
from flax_cached_attn.text.answers import Completion
from flax_cached_attn.text.chat import Messages
from flax_cached_attn.text.model import TextModel
from flax_cached_attn.text.options import TextOptions
from flax_cached_attn.text.scheduling import progress_bar

# The fields of a line that are options of `TextModel`'s methods as they stand.
_OPTIONS = {*NUMBERS, *grammars.KINDS, "max_new_tokens", "stop"}
_OPTIONS |= {"tools", "continue_final_message", "template_variables"}
_FIELDS = {*_OPTIONS, "id", "prompt", "messages", "system", "seed", "logit_bias"}
# Any other field is the user's own data, unless it is plainly meant to change the answer.
_OTHER_OPTIONS = vars(TextOptions()).keys() - {"key", "method", "draft", "cache"} | {
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens", "n", "best_of"),
    *("response_format", "tool_choice", "functions", "stop_sequences", "stop_strings"),
    *("stop_token_ids", "do_sample", "num_beams", "system_prompt", "chat_template_kwargs"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"),
    *("schema", "output_schema", "response_schema", "response_json_schema", "response_mime_type"),
    *("output_format", "json_mode", "regexp", "gbnf", "ebnf", "lark", "structural_tag"),
    *("num_predict", "n_predict", "max_gen_len", "min_length", "num_return_sequences"),
    *("candidate_count", "repeat_penalty", "length_penalty", "penalty_alpha", "typical_p"),
    *("stop_sequence", "stop_words", "stops", "eos_token_id", "ignore_eos", "random_seed"),
    *("bad_words", "bad_words_ids", "suppress_tokens", "allowed_token_ids", "sequence_bias"),
    *("system_message", "system_instruction", "chat_template", "add_generation_prompt"),
    *("enable_thinking", "reasoning_effort", "function_call"),
}
# Data sets use these names too. They are options if they hold an object, or ask for "json".
_OPTION_GROUPS = {"options", "parameters", "params", "format", "extra_body", "sampling_params"}
_OPTION_GROUPS |= {"generation_config", "generation_kwargs", "generate_kwargs", "gen_kwargs"}
# How many lines may be read and not yet begun, and how many may wait for an earlier answer.
_READ_AHEAD = 128
_MOST_UNWRITTEN = 2048
_MOST_NOTICES = 20


class Reader:
    """Reads lines in a thread, so that answers need not wait for a slow pipe's next line.

    Attributes:
        is_exhausted: Whether `take` has given the last line.
    """

    def __init__(self, path: Path) -> None:
        self.is_exhausted = False
        self._queue: queue.Queue[Any] = queue.Queue(_READ_AHEAD)
        threading.Thread(target=self._read, args=[console.open_bytes(path)], daemon=True).start()

    def take(self, wait: bool) -> tuple[int, str] | None:
        """The next line that is not blank, with its number; `None` if there is none now."""
        try:
            line = None if self.is_exhausted else self._queue.get(block=wait)
        except queue.Empty:
            return None
        if isinstance(line, Exception):
            raise line
        self.is_exhausted = line is None
        return line

    def _read(self, file: io.BufferedReader) -> None:
        try:
            with console.as_text(file) as lines:
                for number, line in enumerate(lines, 1):
                    if line.strip():
                        self._queue.put((number, line.rstrip("\n")))
        except Exception as error:
            self._queue.put(error)
        else:
            self._queue.put(None)


@dataclasses.dataclass(eq=False)
class _Line:
    """A line of the input, from when it is read until its answer is written.

    Attributes:
        label: The fields of its answer that say which line it is.
    """

    label: dict[str, Any]
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    completion: Completion | None = None
    error: Exception | None = None

    def result(self) -> dict[str, Any] | None:
        """What to write, or `None` if that is not yet known."""
        answer = self.completion
        if error := self.error or (answer and answer.error):
            return self.label | {"error": str(error)}
        if answer is None or answer.finish_reason is None:
            return None
        reason = answer.finish_reason.name.lower()
        sizes = {
            "prompt_tokens": len(answer.source or answer.prompt),
            "new_tokens": len(answer.tokens),
        }
        return self.label | {"text": answer.text, "finish_reason": reason} | sizes


class _Parser:
    """Turns a line into a completion, with the command's options as its defaults."""

    def __init__(
        self, model: TextModel, system: Messages, converses: bool, options: dict[str, Any]
    ) -> None:
        self._model, self._system, self._converses = model, system, converses
        self._options = options
        self._ignored: set[str] = set()

    def parse(self, number: int, text: str) -> _Line:
        if number == 1 and text.strip() == "[":
            raise ValueError("The input is a JSON array. Put each item on a line: jq -c '.[]'")
        line = _Line({"line": number})
        try:
            fields = _fields(console.checked(text, "It"))
            if "id" in fields:
                line.label["id"] = _checked_id(fields["id"])
            for name in sorted(fields.keys() - _FIELDS):
                _check_is_data(name, fields[name])
                if name not in self._ignored and len(self._ignored) < _MOST_NOTICES:
                    self._ignored.add(name)
                    say(f"line {number}: the field {name!r:.60} is ignored, here and further on")
            prompt, line.options = self._prompt(fields), self._options_of(number, fields)
            (line.completion,) = self._model._completions([prompt], line.options)
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            line.error = error.with_traceback(None)
        return line

    def _prompt(self, fields: dict[str, Any]) -> str | Messages:
        if ("prompt" in fields) == ("messages" in fields):
            raise ValueError(
                f'It needs either "prompt" or "messages"; it has {list(fields)!r:.80}.'
            )
        prompt = fields.get("prompt", fields.get("messages"))
        system = [{"role": "system", "content": fields["system"]}] if "system" in fields else []
        if isinstance(prompt, list):
            has_system = any(isinstance(x, dict) and x.get("role") == "system" for x in prompt[:1])
            if has_system and system:
                raise ValueError('It has both "system" and a system message. Keep one of them.')
            return prompt if has_system or not prompt else [*(system or self._system), *prompt]
        if "messages" in fields or not isinstance(prompt, str):
            raise TypeError(f"Expected a prompt string or a list of messages, got {prompt!r:.60}.")
        if not self._converses:
            if system:
                raise ValueError('"system" needs a chat template, and none is in use.')
            return prompt
        if not prompt.strip():
            raise ValueError("The prompt is empty. Give it some text.")
        return [*(system or self._system), {"role": "user", "content": prompt}]

    def _options_of(self, number: int, fields: dict[str, Any]) -> dict[str, Any]:
        options = dict(self._options)
        if fields.keys() & grammars.KINDS:
            options |= dict.fromkeys(grammars.KINDS)
        options |= {name: fields[name] for name in fields.keys() & _OPTIONS}
        if "logit_bias" in fields:
            biases = fields["logit_bias"]
            if not isinstance(biases, dict) or not all(map(str.isdecimal, biases)):
                raise TypeError('`logit_bias` must map token ids to numbers, as in {"13": -5}.')
            own = {int(token): bias for token, bias in biases.items()}
            options["logit_bias"] = options.get("logit_bias", {}) | own
        if "seed" not in fields:
            return options | {"key": jax.random.fold_in(options["key"], number % 2**32)}
        if type(seed := fields["seed"]) is not int:
            raise TypeError(f"`seed` must be a whole number, got {seed!r:.60}.")
        # The key that `--seed` gives a single prompt.
        return options | {"key": jax.random.fold_in(jax.random.key(seed % 2**32), 0)}


def answer_all(
    model: TextModel, reader: Reader, system: Messages, converses: bool, options: dict[str, Any]
) -> int:
    """Writes a line for each of the reader's. Returns 1 if any fails or misses its grammar."""
    parser, engine = _Parser(model, system, converses, options), model._engine(options)
    waiting, unwritten = collections.deque[_Line](), collections.deque[_Line]()
    began, totals, status = time.perf_counter(), collections.Counter[str](), 0

    def read() -> None:
        while len(waiting) < _READ_AHEAD and len(unwritten) < _MOST_UNWRITTEN:
            if (taken := reader.take(wait=not unwritten)) is None:
                return
            unwritten.append(line := parser.parse(*taken))
            if line.completion:
                waiting.append(line)

    def admit() -> None:
        while waiting and engine.unfinished < _READ_AHEAD + engine.rows:
            completion = waiting[0].completion
            assert completion is not None
            if not engine.has_room_for(completion):
                if engine.unfinished:
                    return  # the cache grows once the rows that are in it have ended
                say(COMPILING)
                longest = max(line.completion.length for line in waiting if line.completion)
                engine.resize(len(waiting) if reader.is_exhausted else None, longest)
            line = waiting.popleft()
            try:
                engine.add([completion], line.options)
            except (ValueError, TypeError, OverflowError) as error:
                line.error = error.with_traceback(None)

    # Answers that appear on a terminal show the progress themselves.
    with progress_bar(None, shown=not sys.stdout.isatty()) as bar:
        while unwritten or not reader.is_exhausted:
            read()
            admit()
            engine.step()
            while unwritten and (result := unwritten[0].result()):
                completion = unwritten.popleft().completion
                print(json.dumps(result), flush=True)
                bar.update()
                totals.update(lines=1, tokens=result.get("new_tokens", 0))
                totals[result.get("finish_reason", "error")] += 1
                fault = result.get("error")
                if completion and (kind := completion.unfinished_grammar):
                    fault = f"The limit of tokens cut the answer short of its `{kind}`."
                if fault:
                    status = 1
                    bar.clear()
                    say(f"flax-cached-attn: line {result['line']}: {fault}")
    _report(totals, time.perf_counter() - began)
    return status


def _report(totals: collections.Counter[str], seconds: float) -> None:
    if not totals["lines"]:
        raise ValueError("The input is empty. Give it a prompt or a conversation on each line.")
    if cut := totals[FinishReason.LENGTH.name.lower()]:
        say(f"the limit of tokens cut {counted(cut, 'answer')} short; see --max-new-tokens")
    answers = counted(totals["lines"] - totals["error"], "answer")
    failed = f", and {counted(totals['error'], 'bad line')}" if totals["error"] else ""
    say(f"{answers} with {counted(totals['tokens'], 'token')} in {seconds:.1f} s{failed}")


def _checked_id(value: Any) -> Any:
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        raise ValueError(f"JSON cannot hold the `id` {value!r:.60}. Make it a string.") from None
    return value


def _check_is_data(name: str, value: Any) -> None:
    """Refuses an unknown field that is a misspelt option, or one that a line cannot set."""
    spelled = re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", name.strip()).lower()
    # A name that is close to a plain word, as "choice" is to "choices", may well be data.
    terms = [*NUMBERS, *(field for field in _FIELDS if "_" in field)]
    is_close = difflib.get_close_matches(spelled, terms, cutoff=0.9)
    is_group = spelled in _OPTION_GROUPS and (isinstance(value, dict) or value == "json")
    if is_close or is_group or spelled in _OTHER_OPTIONS or spelled in _FIELDS - {"id"}:
        raise ValueError(
            f"The field {name!r} would have no effect. Rename or remove it; a line takes "
            f"{', '.join(sorted(_FIELDS))}."
        )


def _fields(text: str) -> dict[str, Any]:
    """A line as an object, without the fields that stand for an empty cell."""
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"It is not JSON: {error.msg} (column {error.colno}). Give each line a whole value, "
            'such as {"prompt": "Hi"}.'
        ) from None
    if not isinstance(value, dict):
        return {"prompt": value}
    fields = {}
    for name, field in value.items():
        # A data frame with gaps in a column writes them as null or NaN, and its integers as 5.0.
        if field == "" and name not in ("id", "prompt"):
            continue
        if isinstance(field, float) and name != "id" and field.is_integer():
            fields[name] = int(field)
        elif field is not None and not (isinstance(field, float) and math.isnan(field)):
            fields[name] = field
    return fields
