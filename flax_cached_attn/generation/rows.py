"""`Rows`, on which all generation runs. Read it from top to bottom to follow a prompt.

    admit     prefills prompts into some rows, and draws the first token of each
    advance   runs the compiled loop for a short slice
    read      brings the rows' tokens to the host
    release   ends rows, and offers what they hold to a prefix cache

`generate` admits one batch and advances until it has ended. `stream` reads after each slice. An
`Engine` admits requests to free rows between slices.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int

from flax_cached_attn.cache.packed import PackedCache
from flax_cached_attn.core.checks import to_host
from flax_cached_attn.core.columns import read_columns
from flax_cached_attn.core.sharding import keeping_layout
from flax_cached_attn.decoding import caches, loop, sizes
from flax_cached_attn.decoding.prompts import Prompts
from flax_cached_attn.decoding.result import FinishReason, Generation
from flax_cached_attn.decoding.state import LoopInputs, LoopState
from flax_cached_attn.generation.batch import Batch
from flax_cached_attn.generation.drafts import Draft, checked_draft_length
from flax_cached_attn.generation.pacing import SliceSizer
from flax_cached_attn.generation.prefiller import Paused, Prefiller, Start, finish
from flax_cached_attn.prefix.store import Context

_UNBOUNDED = np.iinfo(np.int32).max


class Rows:
    """A fixed number of rows, each of which generates for one prompt at a time.

    Making one checks the models, and computes nothing.

    Attributes:
        target: The model that is generated from.
        draft: The draft model, if there is one.
        widths: The most tokens that a row can hold now, and after each growth that is to come.
        inputs: What the loop reads, the weights among it; `None` while no row needs it.
        caches: The target's and the draft's; `None` before the first admission, as is `state`.
        state: The rest of what the loop changes.
    """

    def __init__(self, like: Batch, size: int | None = None, width: int | None = None) -> None:
        """Rows for this batch or, with a `size` and a `width`, for any rows of batches like it."""
        self.placement, self._traced = like.placement, like.traced
        self.target = Prefiller(like, size)
        self.draft = Prefiller(like, size, of_draft=True) if like.drafter else None
        self._models = [model for model in (self.target, self.draft) if model]
        infos, limit = [model.info for model in self._models], self.target.limit
        self.num_drafts = checked_draft_length(like.options.draft, infos, limit)
        # The models in whose caches the samples of a prompt share its keys.
        self._sharing: list[Prefiller] = []
        if size is None or width is None:
            self.check(like)
            self._new = int(like.limits.max())
            if like.copies > 1:
                self._sharing = [x for x in self._models if x.shares(like.prompts, self._new)]
            before, backend = self.target.held + like.prompts.longest, infos[0].step_backend
            self._longest = before + self._new
            self.widths = sizes.stage_widths(before, self._longest, backend, like.traced)
            self.size = self._padded(like, len(like))
            self.size -= self.size % like.copies if self._sharing else 0
        else:
            self.size, self.widths = size, [width]
        self.inputs: Any = None
        self.caches: Any = None
        self.state: Any = None
        self._seen: tuple[Any, Any] = None, None
        self.reused = np.zeros(self.size, np.int32)
        self._contexts: dict[int, Context | None] = {}

    def check(self, batch: Batch) -> None:
        """Raises if the models cannot continue these prompts as asked."""
        for model in self._models:
            model.check(batch)

    def start(self, batch: Batch) -> None:
        """Admits the batch that the rows were made for. Any further rows stay idle."""
        sampler, prompts = batch.sampler, len(batch.prompts)
        if not self._traced:
            sampler = sampler.with_row_keys() if sampler.has_default_key else sampler
            sampler = sampler.select(np.resize(np.arange(len(batch)), self.size))
            options = sampler.rows.padded(every_option=not sampler.rows.is_plain)
            options.max_new_tokens[len(batch) :] = 0  # type: ignore[index]
            sampler = sampler.replace(rows=options, skips_unused=not options.is_plain)
        batch = batch.of_prompts(np.arange(prompts), self._padded(batch, prompts))
        with self.placement.active():
            finish(self.admit(batch.replace(sampler=sampler)))

    def admit(
        self,
        batch: Batch,
        rows: Int[np.ndarray, " n"] | None = None,
        shared: Start | None = None,
        **pacing: Any,
    ) -> Paused[None]:
        """Prefills the batch, and draws the first token of each of its rows.

        Args:
            batch: Its sampler has a row for each of `rows`.
            rows: Where those go; one that is past the last is dropped. `None`: they are all rows.
            shared: What other rows hold of these prompts.
            **pacing: The `chunk` and the `sizer` of the prefill.
        """
        batch = batch.replace(sampler=batch.sampler.replace(backend=self.target.info.backend))
        width, prompts, sampler = self.widths[0], batch.prompts, batch.sampler
        parents = np.arange(self.size if rows is None else len(rows), dtype=np.int32)
        parents = np.minimum(parents // batch.copies, len(prompts) - 1)
        new, tokens = self._inputs_for(batch, parents), prompts.padded(width).tokens
        if rows is None:
            self._compile_ahead(batch, new, tokens, parents)

        def prefill(model: Prefiller, runner: Any, prompts: Prompts, shared: Any) -> Paused[Any]:
            own = self._width_of_prefill(model, batch)
            done = yield from model.prefill(
                runner, prompts, own, batch.versions[0], shared=shared, **pacing
            )
            return done._replace(cache=self._forked(model, done.cache, parents, batch.copies))

        done = yield from prefill(self.target, batch.runner, prompts, shared)
        if rows is None and self._loop_draws_first:
            last = done.last if batch.copies == 1 else caches.take_rows(done.last, parents)
            new, given = new.replace(prefilled=last), (tokens[parents], prompts.lengths[parents])
            state = LoopState.of_prompts(*given, last.aux, sampler.top_logprobs)
            state = self.placement.hand_back(state) if self.placement.device else state
        else:
            state = loop.begin(sampler, tokens, prompts.lengths, done.last, parents)
        draft_cache = None
        if self.draft:
            own = prompts.for_draft(self.draft.info.vocabulary)
            draft_cache = (yield from prefill(self.draft, batch.drafter, own, None)).cache
        if rows is None:
            rows, self.inputs, self.state = np.arange(self.size), new, state
            self.caches = done.cache, draft_cache
        else:
            self._replace(rows, new, (done.cache, draft_cache), state)
        for row, parent in zip(rows[rows < self.size], parents, strict=False):
            self.reused[row], self._contexts[row] = done.reused[parent], done.contexts[parent]

    def advance(self, steps: int = _UNBOUNDED, least_busy: int = 1) -> None:
        """One slice. It ends early if the cache must grow, or fewer than `least_busy` rows are."""
        self.run(loop.decode, *map(np.int32, (steps, self._room, least_busy)))

    def run(self, program: Any, *args: Any) -> Any:
        """Calls one of the loop's programs, and returns what it gives beside the new state."""
        with self.placement.active():
            as_before = keeping_layout((self.caches, self.state))
            *changed, result = program(self.inputs, self.caches, self.state, *args)
            self.caches, self.state = as_before(tuple(changed))
        return result

    def read(self, state: LoopState | None = None) -> Any:
        """The state, or an earlier one, as NumPy unless it is traced."""
        state = state or self.state
        if self._seen[0] is not state:
            self._seen = state, state if self._traced else jax.tree.map(to_host, state)
        return self._seen[1]

    def release(self, chosen: Bool[np.ndarray, " rows"]) -> None:
        """Those of these rows that are running end with `LENGTH`."""
        self._end(chosen)
        seen = self.read()
        # A row that holds only its prompt was offered with it.
        offered = chosen & seen.holds_its_tokens & (seen.fed > seen.start)
        contexts = [
            self._contexts.pop(row, None) if chosen[row] else None for row in range(self.size)
        ]
        contexts = [context if offered[row] else None for row, context in enumerate(contexts)]
        with self.placement.active():
            tokens = [row[:fed] for row, fed in zip(seen.tokens, seen.fed, strict=True)]
            self.target.remember(self.caches[0], contexts, tokens)

    def held_tokens(self, row: int) -> Int[np.ndarray, " time"]:
        """Those whose keys are in a row. They stay there after it has ended."""
        seen = self.read()
        return seen.tokens[row, : seen.fed[row] * seen.holds_its_tokens[row]]

    def slices(self, sizer: SliceSizer) -> Iterator[LoopState]:
        """Advances until every row has ended. The next slice runs while the caller reads one."""
        # A step emits at least one token, or feeds the last to a returned cache.
        left = int(self.inputs.sampler.rows.max_new_tokens.max()) - 1 + int(self.inputs.flush)
        left = max(left, int(self.inputs.flush)) + self.num_drafts * self.target.info.is_recurrent
        left += self.inputs.prefilled is not None
        while left > 0:
            if self._traced:
                self.advance()
                left = left if len(self.widths) > 1 else 0
            else:
                finished = self.state
                self.advance(steps := sizer.steps)
                yield finished
                sizer.wait_for(self.state.total)
                if not (seen := self.read()).busy(self.inputs.flush).any():
                    break
                if not seen.is_out_of_room(self.inputs, self._room):
                    left -= steps
                    continue
            if left:
                self._grow()
                sizer.restart()
        yield self.state

    def result(self, batch: Batch, cut_short: bool = False) -> Generation:
        """Of the batch that was started. With `cut_short`, its rows end where they are."""
        cache, count, has_store = None, len(batch), batch.options.prefix_cache is not None
        if cut_short:
            self._end(np.ones(self.size, bool))
            for _ in self.slices(SliceSizer()) if self.inputs.flush else ():
                pass
        if self.target in self._sharing and (self.inputs.flush or has_store):
            self._unshare()
        if has_store:
            self.release(np.ones(self.size, bool))
        with self.placement.active():
            seen = jax.tree.map(lambda leaf: leaf[:count], self.read())
            self.check_answers(batch, seen)
            columns = seen.answers(int(batch.limits.max()), batch.sampler.pad_id)
            if self.inputs.flush:
                cache = self.target.returned(self.caches[0], self.widths[0], self._longest)
        # What is already on the device as it is returned need not be copied there again.
        own = self.state if count == self.size and not self.placement.mesh else seen
        counts = {"reused": self.reused[:count], "drafted": own.drafted, "accepted": own.accepted}
        result = Generation(
            lengths=seen.total - seen.start, finish_reason=own.finish, **counts, **columns
        )  # type: ignore[arg-type]
        result, cache = self.placement.hand_back((result, cache))
        return dataclasses.replace(result, cache=cache and batch.runner.model.export_cache(cache))

    def check_answers(self, batch: Batch, seen: LoopState) -> None:
        """Raises if what this batch's rows have generated changes a mask of the model's own."""
        if self.target.checks_answers:
            new, rows = int(batch.limits.max()), batch.of_prompts(batch.parents)
            fed = (seen.total - seen.start - 1 + int(batch.options.return_cache)).clip(0)
            texts = rows.prompts.extended(read_columns(seen.tokens, seen.start, max(new, 1)), fed)
            self.target.check_request(rows.runner, texts, 0)

    @property
    def _loop_draws_first(self) -> bool:
        """Whether the loop draws a batch's first tokens too, so that its sampler compiles once.

        That takes a branch in each step, for which an accelerator would wait on its host.
        """
        return not (
            self._traced or self.num_drafts or self.placement.mesh or sizes.on_accelerator()
        )

    @property
    def _room(self) -> int:
        return self.widths[0] - self.target.held if len(self.widths) > 1 else _UNBOUNDED

    def _padded(self, batch: Batch, rows: int) -> int:
        """A processor may tell rows apart, and another kind of key draws by the batch's shape."""
        options = batch.options
        if (
            self._traced
            or options.processors
            or options.return_cache
            or not batch.sampler.has_default_key
        ):
            return rows
        return min(model.padded_size(rows, self.widths[-1]) for model in self._models)

    def _width_of_prefill(self, model: Prefiller, batch: Batch) -> int:
        if batch.copies == 1:
            return self.widths[0]
        return sizes.bucket(model.held + batch.prompts.longest)

    def _own_slots(self, model: Prefiller) -> int:
        """For how many tokens each row of the model's cache now needs slots of its own."""
        width = self.widths[0]
        return min(width, sizes.own_slots(self._new)) if model in self._sharing else width

    def _forked(
        self, model: Prefiller, cache: PackedCache, parents: Int[np.ndarray, " n"], copies: int
    ) -> PackedCache:
        """The rows' cache, from that of their prompts."""
        if copies == 1:
            return cache
        together = copies if model in self._sharing else 1
        return model.forked(cache, parents[::together], self._own_slots(model), together)

    def _unshare(self) -> None:
        """Gives the target an ordinary cache, which is what a caller and a prefix cache take."""
        self._sharing.remove(self.target)
        with self.placement.active():
            whole = caches.unshared(self.caches[0], self.target.capacity(self.widths[0]))
        self.caches = whole, self.caches[1]

    def _inputs_for(self, batch: Batch, parents: Int[np.ndarray, " n"]) -> LoopInputs:
        def forked(model: Any, runner: Any) -> Any:
            return model and model.prepared(runner if batch.copies == 1 else runner.select(parents))

        draft = batch.options.draft
        confidence = draft.min_confidence if isinstance(draft, Draft) else 0
        return LoopInputs(
            runner=forked(self.target, batch.runner),
            sampler=batch.sampler,
            flush=np.bool_(batch.options.return_cache),
            drafter=forked(self.draft, batch.drafter),
            min_confidence=np.float32(confidence) if confidence else None,
            num_drafts=self.num_drafts,
            info=self.target.info,
            draft_info=self.draft.info if self.draft else None,
        )

    def _compile_ahead(self, batch: Batch, inputs: LoopInputs, tokens: Any, parents: Any) -> None:
        """Lets a new loop compile beside the prefill, where its arguments' types are plain."""
        placement = self.placement
        prompts = batch.prompts
        info = self.target.info
        sampler = inputs.sampler
        kind = (
            self.size,
            self.widths[0],
            sampler.skips_unused,
            sampler.top_logprobs,
            self.num_drafts,
            *[
                (batch.copies, self._width_of_prefill(x, batch), self._own_slots(x))
                for x in self._sharing
            ],
        )
        is_placed = placement.mesh or placement.device or batch.options.cache is not None
        has_groups = prompts.prefix_lengths is not None or prompts.block_ids is not None
        if self._traced or is_placed or has_groups or kind in info.loops or batch.limits.max() < 2:
            return
        info.loops.add(kind)
        last = info.outputs.map(lambda x: x.update(shape=(len(prompts), *x.shape)))
        if self._loop_draws_first:
            last = last.map(lambda x: x.update(shape=(self.size, *x.shape[1:])))
            inputs = inputs.replace(prefilled=last)
            given = (tokens[parents], prompts.lengths[parents])
            state = LoopState.of_prompts(*given, last.aux, sampler.top_logprobs)
        else:
            loop.begin.compile_ahead(sampler, tokens, prompts.lengths, last, parents)
            state = jax.eval_shape(loop.begin, sampler, tokens, prompts.lengths, last, parents)

        def types_of_cache(model: Prefiller) -> PackedCache:
            if model not in self._sharing:
                return model.cache_types(self.size, self.widths[0])
            prefilled = model.cache_types(len(prompts), self._width_of_prefill(model, batch))
            return jax.eval_shape(
                lambda x: self._forked(model, x, parents, batch.copies), prefilled
            )

        empty = tuple(x and types_of_cache(x) for x in (self.target, self.draft))
        loop.decode.compile_ahead(inputs, empty, state, *np.zeros(3, np.int32))

    def _replace(
        self, rows: Int[np.ndarray, " n"], inputs: LoopInputs, new_caches: Any, new: LoopState
    ) -> None:
        """Puts the rows of a small batch among those that are running."""
        adopt, models = self.placement.adopt, (self.target, self.draft)
        if self.state is None:
            self.caches = tuple(x and x.empty(self.size, self.widths[0]) for x in models)
            self.state = adopt(new.idle(self.size))
        if self.state.most_likely < new.most_likely:
            self.state = adopt(self.read().reporting(new.most_likely))
        as_before = keeping_layout((self.caches, self.state))
        replaced = loop.replace_rows(self.caches, self.state, rows, new_caches, new)
        self.caches, self.state = as_before(replaced)

        old = self.inputs or inputs.select(np.zeros(self.size, np.int32))
        arguments = adopt(old.row_arguments)
        if any(leaf.size for leaf in jax.tree.leaves(arguments)):
            as_before = keeping_layout(arguments)
            arguments = as_before(caches.set_rows(arguments, rows, inputs.row_arguments))
        options = old.sampler.rows.with_rows(rows, inputs.sampler.rows)
        sampler = inputs.sampler.replace(rows=options)
        self.inputs = inputs.with_row_arguments(arguments).replace(sampler=sampler)

    def _end(self, chosen: Bool[np.ndarray, " rows"]) -> None:
        seen = self.read()
        if (ending := chosen & seen.running).any():
            finish = np.where(ending, np.int32(FinishReason.LENGTH), seen.finish)
            old = self.state.finish
            new = jax.device_put(finish, old.sharding if old.committed else None)
            self.state = self.state.replace(finish=new)
            self._seen = self.state, seen.replace(finish=finish)

    def _grow(self) -> None:
        del self.widths[0]
        capacities = tuple(
            x.capacity(self._own_slots(x)) for x in (self.target, self.draft or self.target)
        )
        with self.placement.active():
            self.caches, self.state = loop.grow(self.caches, self.state, self.widths[0], capacities)
