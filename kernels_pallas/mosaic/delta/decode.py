"""The delta rule's decode kernel: a token at a time, with the state in registers.

The columns of a state do not depend on each other. A thread block takes a strip of one head's, reads it once for each
row, and writes it only after the tokens that have a slot.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from meshserve.kernels_pallas.delta.interface import DeltaTokens, StateRows
from meshserve.kernels_pallas.mosaic.rows import WARPS, across
from meshserve.kernels_pallas.mosaic.spec import Ref, Scalar, lane_kernel

# The tile of a state that the threads hold between them with one register each, of four neighbours.
TILE_ROWS = 8
STRIP_COLUMNS = 64
# Even an idle block takes time to launch, and most of a prefill step's rows are idle. So one may take several.
MOST_WORKERS = 64

# Each warp has whole columns, so that a sum over the keys' channels needs no shared memory.
_STATE = plgpu.Layout.TILED(
    plgpu.Tiling(((TILE_ROWS, STRIP_COLUMNS), (STRIP_COLUMNS // WARPS,), (4,))),
    warp_dims=(-3,),
    lane_dims=(-4, -2),
    vector_dim=-1,
)

State = Float[Array, "key_dim columns"]


# Under jit, layers share a trace of the kernel.
@partial(jax.jit, static_argnames="interpret")
def decode(
    tokens: DeltaTokens,
    states: Float[Array, "slots heads key_dim value_dim"],
    rows: StateRows,
    interpret: plgpu.InterpretGPUParams | None,
) -> tuple[Float[Array, "tokens heads value_dim"], Array]:
    """The outputs, and the pool, which is updated in place."""
    _, heads, _, value_dim = states.shape
    row_count = len(rows.counts)
    workers = min(row_count, MOST_WORKERS)
    pool = jax.new_ref(states)

    def delta_decode(tokens: DeltaTokens, rows: StateRows, outputs: Ref) -> None:
        head = lax.axis_index("head")
        columns = pl.ds(lax.axis_index("strip") * STRIP_COLUMNS, STRIP_COLUMNS)

        @pl.loop(lax.axis_index("worker"), row_count, step=workers)
        def _(row: Scalar) -> None:
            start = rows.starts[row]
            stop = start + rows.counts[row]
            read = rows.reads[row]
            pl.when(start < stop)(
                partial(_take_row, tokens, rows.writes, pool, outputs, head, columns, start, stop, read)
            )

    outputs = lane_kernel(
        delta_decode,
        interpret=interpret,
        out_type=jax.ShapeDtypeStruct(tokens.values.shape, jnp.float32),
        grid=(workers, heads, value_dim // STRIP_COLUMNS),
        grid_names=("worker", "head", "strip"),
    )(tokens, rows)
    # The kernel leaves the other tokens unwritten. This fuses into what follows, where clearing them would be a launch.
    offsets = jnp.arange(len(outputs))[:, None] - rows.starts
    is_in_row = ((offsets >= 0) & (offsets < rows.counts)).any(axis=1)
    return jnp.where(is_in_row[:, None, None], outputs, 0), jax.freeze(pool)


def _take_row(
    tokens: DeltaTokens,
    writes: Ref,
    pool: Ref,
    outputs: Ref,
    head: Scalar,
    columns: pl.Slice,
    start: Scalar,
    stop: Scalar,
    read: Scalar,
) -> None:
    slots, heads, key_dim, _ = pool.shape
    shape = key_dim, STRIP_COLUMNS
    key_head = lax.div(head, heads // tokens.keys.shape[1])

    def down_columns(source: Ref, token: Scalar) -> State:
        vector = plgpu.load(source.at[token, key_head], layout=_STATE.reduce(1), optimized=False)
        return across(vector, STRIP_COLUMNS, _STATE)

    def take_token(token: Scalar, state: State) -> State:
        query = down_columns(tokens.queries, token)
        key = down_columns(tokens.keys, token)
        values: Ref = tokens.values
        value = plgpu.load(values.at[token, head, columns], layout=_STATE.reduce(0), optimized=False)
        write = writes[token]
        state *= jnp.exp(tokens.log_decays[token, head])
        update = tokens.strengths[token, head] * (value - (key * state).sum(axis=0))
        state += key * plgpu.layout_cast(lax.broadcast_in_dim(update, shape, (1,)), _STATE)

        @pl.when(write < slots)
        def _() -> None:
            pool[write, head, :, columns] = state

        outputs[token, head, columns] = (query * state).sum(axis=0)
        return state

    first = lax.cond(
        read < slots,
        lambda: plgpu.load(pool.at[read, head, :, columns], layout=_STATE, optimized=False),
        lambda: plgpu.layout_cast(jnp.zeros(shape, jnp.float32), _STATE),
    )
    lax.fori_loop(start, stop, take_token, first)
