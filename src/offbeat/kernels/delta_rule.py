"""This kernel applies the gated delta rule token by token, to the engine's states where they lie."""

from offbeat.kernels.launch import kernel
from offbeat.kernels.simd import Array, f32


@kernel
def advance(
    task: int, thread: int, inputs: tuple, step: tuple, states: Array, work: Array, out: Array
) -> None:
    """Take one head of one sequence through its tokens. `step` has the sequences' slots and first tokens."""
    (queries, keys, values, kept, rates), (slots, starts) = inputs, step
    sequence, head = divmod(task, states.shape[1])
    state, written = states[slots[sequence], head], work[thread]
    for token in range(starts[sequence], starts[sequence + 1]):
        query, key, value, result = (
            queries[token, head],
            keys[token, head],
            values[token, head],
            out[token, head],
        )
        keep, rate = kept[token, head], rates[token, head]
        written[:], result[:] = f32(0), f32(0)
        for i in range(len(key)):
            row, weight = state[i], key[i]
            for j in range(len(row)):
                written[j] += weight * row[j]
        for j in range(len(written)):
            written[j] = (value[j] - keep * written[j]) * rate
        for i in range(len(key)):
            row, weight, read = state[i], key[i], query[i]
            for j in range(len(row)):
                row[j] = new = keep * row[j] + weight * written[j]
                result[j] += read * new
