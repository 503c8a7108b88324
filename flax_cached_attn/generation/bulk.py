"""`generate(max_rows=)`: any number of prompts through a few rows, as one result."""

import jax
import numpy as np

from flax_cached_attn.core.checks import is_traced
from flax_cached_attn.decoding import sizes
from flax_cached_attn.decoding.result import Generation
from flax_cached_attn.generation.batch import Batch
from flax_cached_attn.generation.prefiller import Prefiller
from flax_cached_attn.generation.scheduler import Scheduler


def generate_in_rows(batch: Batch) -> Generation:
    options, limits = batch.options, batch.sampler.rows.max_new_tokens
    if options["cache"] is not None or options["return_cache"]:
        raise ValueError(
            "With `max_rows` no cache holds every prompt, so `cache` and `return_cache` cannot be "
            "used. A `prefix_cache` carries keys from call to call."
        )
    if is_traced(batch.runner, batch.prompts, batch.sampler, jax.device_put(0)):
        raise TypeError("`max_rows` refills rows from the host, so it cannot be used under `jit`.")

    # Every prompt is checked before any work is done.
    rows, parents = options["max_rows"], batch.parents
    runner = batch.runner.select(parents[:rows])
    model = Prefiller(runner, rows, batch.placement, max_length=options["max_length"])
    batch.prompts.check_ids(model.info.vocabulary)
    model.check_fits(batch.prompts, limits)
    longest = int((batch.prompts.lengths[parents] + limits).max())
    scheduler = Scheduler(rows, options["max_length"] or model.capacity(sizes.bucket(longest)))
    # The longest answers start first, so that few rows are idle at the end.
    order = np.argsort(-limits, kind="stable")
    numbers = {scheduler.add(batch.row(number)): number for number in order}

    shape, k, pad_id = (
        (len(parents), limits.max()),
        batch.sampler.top_logprobs,
        batch.sampler.pad_id,
    )
    columns = {"tokens": np.full(shape, pad_id), "logprobs": np.zeros(shape, np.float32)}
    if k:
        columns["top_tokens"] = np.full((*shape, k), pad_id)
        columns["top_logprobs"] = np.zeros((*shape, k), np.float32)
    lengths, finish, reused, drafted, accepted = np.zeros((5, len(parents)), np.int32)
    while scheduler.busy:
        for update in scheduler.step():
            request, row = update.request, numbers[update.request]
            first, lengths[row] = lengths[row], lengths[row] + len(update.tokens)
            for name, array in columns.items() if update.tokens else ():
                array[row, first : lengths[row]] = getattr(update, name)
            finish[row], reused[row] = update.finish_reason or 0, request.reused
            drafted[row], accepted[row] = request.drafted, request.accepted
    counts = {"lengths": lengths, "reused": reused, "drafted": drafted, "accepted": accepted}
    result = Generation(finish_reason=finish, **counts, **columns)  # type: ignore[arg-type]
    return batch.placement.hand_back(jax.device_put(result, batch.placement.device))
