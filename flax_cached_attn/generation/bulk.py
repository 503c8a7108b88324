"""`generate(max_rows=)`: any number of prompts through a few rows, as one result."""

import jax
import numpy as np

from flax_cached_attn.decoding import sizes
from flax_cached_attn.decoding.result import Generation
from flax_cached_attn.generation.batch import Batch
from flax_cached_attn.generation.prefiller import Prefiller
from flax_cached_attn.generation.scheduler import Scheduler


def generate_in_rows(batch: Batch, rows: int) -> Generation:
    options, limits = batch.options, batch.limits
    if options.cache is not None or options.return_cache:
        raise ValueError(
            "With `max_rows` no cache holds every prompt, so `cache` and `return_cache` cannot be "
            "used. A `prefix_cache` carries keys from call to call."
        )
    if batch.traced:
        raise TypeError("`max_rows` refills rows from the host, so it cannot be used under `jit`.")

    # Every prompt is checked before any work is done.
    model = Prefiller(batch)
    if not model.info.takes_any_batch and any(
        len(batch.prompts) in x.shape for x in batch.runner.kwargs.arrays
    ):
        raise ValueError(
            "With `max_rows` the model is given only some of the prompts at a time, and it does "
            "not take that. Pass what has a row for each prompt in `row_kwargs`."
        )
    batch.prompts.check_ids(model.info.vocabulary)
    model.check_fits(batch.prompts, limits)
    longest = int((batch.prompts.lengths[batch.parents] + limits).max())
    scheduler = Scheduler(rows, options.max_length or model.capacity(sizes.bucket(longest)))
    # The longest answers start first, so that few rows are idle at the end.
    each = batch.rows()
    numbers = {scheduler.add(each[number]): number for number in np.argsort(-limits, kind="stable")}
    del each

    shape, k, pad_id = (len(batch), limits.max()), batch.sampler.top_logprobs, batch.sampler.pad_id
    columns = {
        "tokens": np.full(shape, pad_id),
        "logprobs": np.zeros(shape, np.float32),
        "top_tokens": np.full((*shape, k), pad_id) if k else None,
        "top_logprobs": np.zeros((*shape, k), np.float32) if k else None,
        "aux": jax.tree.map(lambda x: np.zeros(shape + x.shape, x.dtype), model.info.outputs.aux),
    }
    lengths, finish, reused, drafted, accepted = np.zeros((5, len(batch)), np.int32)
    while scheduler.busy:
        for update in scheduler.step():
            if update.error:
                raise update.error
            request, row = update.request, numbers[update.request]
            first, lengths[row] = lengths[row], lengths[row] + len(update.tokens)
            for name, arrays in columns.items() if update.tokens else ():
                new = jax.tree.leaves(update.aux) if name == "aux" else [getattr(update, name)]
                for whole, part in zip(jax.tree.leaves(arrays), new, strict=False):
                    whole[row, first : lengths[row]] = part
            finish[row], reused[row] = update.finish_reason or 0, request.reused
            drafted[row], accepted[row] = request.drafted, request.accepted
    counts = {"lengths": lengths, "reused": reused, "drafted": drafted, "accepted": accepted}
    return batch.placement.hand_back(Generation(finish_reason=finish, **counts, **columns))  # type: ignore[arg-type]
