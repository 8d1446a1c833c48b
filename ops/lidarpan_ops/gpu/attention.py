"""Window attention with an online softmax. Each program handles a block of slots and iterates over its windows.

"Local" rows are the program's block, and "remote" rows are the block being iterated over. There is no per-pair table
load: vectors are multiplied by all table rows at once, and pairs gather from the product. For the output, pair weights
are summed by bin and then multiplied by the table. Positions, bins and sums are tuples with one tensor per axis.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lidarpan_ops.attention import HEAD_DIM, WINDOW_STEPS
from lidarpan_ops.gpu.conv import _get_dot_precision

MAX_GRADIENT_PROGRAMS = 2048
"""Each program has separate table gradient sums, reduced in a fixed order: atomics would be nondeterministic."""
BLOCK = tl.constexpr(16)
"""Slots in a block. With 32, the kernels run out of registers."""
LAUNCH_OPTIONS = {"num_warps": 8, "num_stages": 1}
"""With four warps, each thread holds more values than it has registers."""
WIDTH = tl.constexpr(HEAD_DIM)
STEPS = tl.constexpr(WINDOW_STEPS)
SCALE = tl.constexpr(HEAD_DIM**-0.5)
PADDED_STEPS = tl.constexpr(32)
PADDED_BINS = tl.constexpr(64)
"""Steps and bins, rounded up to powers of two."""
QUERY = tl.constexpr(0)
KEY = tl.constexpr(1)
VALUE = tl.constexpr(2)


@triton.jit
def _load_slots(order: tl.tensor, positions: tl.tensor, slot: tl.tensor, mask: tl.tensor, count: int) -> tl.tuple:
    """Return the flat (row, head) index and the positions of each `slot`."""
    index = tl.load(order + slot, mask=slot < count, other=0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    x = tl.load(positions + slot, mask=mask, other=0.0)
    y = tl.load(positions + count + slot, mask=mask, other=0.0)
    return index, (x, y, tl.load(positions + 2 * count + slot, mask=mask, other=0.0))


@triton.jit
def _load_block_spans(spans: tl.tensor, block: int, count: int) -> tl.tuple:
    slot = block * BLOCK + tl.arange(0, BLOCK)
    start_slot = tl.load(spans + slot, mask=slot < count, other=0)
    return slot, start_slot, tl.load(spans + count + slot, mask=slot < count, other=0)


@triton.jit
def _get_vector_pointers(vectors: tl.tensor, index: tl.tensor) -> tl.tensor:
    return vectors + index[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]


@triton.jit
def _load_vectors(vectors: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(_get_vector_pointers(vectors, index), mask=mask[:, None], other=0.0)


@triton.jit
def _get_table_rows(role: tl.constexpr, axis: tl.constexpr) -> tl.tuple:
    row = tl.arange(0, PADDED_BINS)
    return ((tl.program_id(1) * 3 + role) * 3 + axis) * 2 * STEPS + row, row < 2 * STEPS


@triton.jit
def _compute_bins(local: tl.tuple, remote: tl.tuple, SIGN: tl.constexpr, EXPONENTIAL: tl.constexpr) -> tl.tuple:
    """Return (local, remote) bins for each axis. `SIGN` is 1 if the local rows are queries, and -1 if they are keys."""
    x = SIGN * (local[0][:, None] - remote[0][None, :])
    y = SIGN * (local[1][:, None] - remote[1][None, :])
    z = SIGN * (local[2][:, None] - remote[2][None, :])
    if EXPONENTIAL:
        # Widths double every second bin, so the exponent and top mantissa bit give the bin index.
        bin_distance = tl.minimum(((tl.abs(z) + 2.0).to(tl.int32, bitcast=True) >> 22) - 256, STEPS - 1)
        z_bin = STEPS + tl.where(z >= 0, bin_distance, -1 - bin_distance)
    else:
        z_bin = z.to(tl.int32) + (STEPS - 1)
    return x.to(tl.int32) + (STEPS - 1), y.to(tl.int32) + (STEPS - 1), z_bin


@triton.jit
def _compute_table_products(
    vectors: tl.tensor,
    tables: tl.tensor,
    role: tl.constexpr,
    bins: tl.tuple,
    IS_LOCAL: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Return the (local, remote) dot products of `vectors` with the table rows at each pair's `bins`."""
    products = tl.zeros((BLOCK, BLOCK), tl.float32)
    for axis in tl.static_range(3):
        row, row_mask = _get_table_rows(role, axis)
        table = _load_vectors(tables, row, row_mask)
        if IS_LOCAL:
            products += tl.gather(tl.dot(vectors, tl.trans(table), input_precision=PRECISION), bins[axis], 1)
        else:
            products += tl.gather(tl.dot(table, tl.trans(vectors), input_precision=PRECISION), bins[axis], 0)
    return products


@triton.jit
def _compute_logits(
    local: tl.tensor, remote: tl.tensor, tables: tl.tensor, bins: tl.tuple, ROLE: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    logits = tl.dot(local, tl.trans(remote), input_precision=PRECISION)
    logits += _compute_table_products(local, tables, ROLE, bins, True, PRECISION)
    return logits + _compute_table_products(remote, tables, 1 - ROLE, bins, False, PRECISION)


@triton.jit
def _create_zero_sums(EXPONENTIAL: tl.constexpr) -> tl.tuple:
    step_sums = tl.zeros((BLOCK, PADDED_STEPS), tl.float32)
    return step_sums, step_sums, tl.zeros((BLOCK, PADDED_BINS if EXPONENTIAL else PADDED_STEPS), tl.float32)


@triton.jit
def _accumulate_by_step(sums: tl.tensor, weights: tl.tensor, position: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    one_hot = tl.where(position.to(tl.int32)[:, None] == tl.arange(0, PADDED_STEPS)[None, :], 1.0, 0.0)
    return tl.dot(weights, one_hot.to(weights.dtype), sums, input_precision=PRECISION)


@triton.jit
def _accumulate_weights(
    sums: tl.tuple,
    weights: tl.tensor,
    remote: tl.tuple,
    bins: tl.tuple,
    EXPONENTIAL: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """Sum (local, remote) `weights` by the remote row's step with a matrix product. The range axis is summed by bin."""
    if EXPONENTIAL:
        one_hot = tl.trans(bins[2])[None, :, :] == tl.arange(0, PADDED_BINS)[:, None, None]
        z_sums = sums[2] + tl.trans(tl.sum(tl.where(one_hot, tl.trans(weights).to(tl.float32)[None, :, :], 0.0), 1))
    else:
        z_sums = _accumulate_by_step(sums[2], weights, remote[2], PRECISION)
    x = _accumulate_by_step(sums[0], weights, remote[0], PRECISION)
    return x, _accumulate_by_step(sums[1], weights, remote[1], PRECISION), z_sums


@triton.jit
def _gather_bin_sums(
    sums: tl.tuple, local: tl.tuple, axis: tl.constexpr, SIGN: tl.constexpr, EXPONENTIAL: tl.constexpr
) -> tl.tensor:
    """Convert the `sums` of `_accumulate_weights` along `axis` to (local, bins)."""
    if EXPONENTIAL and axis == 2:
        bin_sums = sums[axis]
    else:
        step = local[axis].to(tl.int32)[:, None] - SIGN * (tl.arange(0, PADDED_BINS)[None, :] - (STEPS - 1))
        inside = (step >= 0) & (step < STEPS)
        bin_sums = tl.where(inside, tl.gather(sums[axis], tl.where(inside, step, 0), 1), 0.0)
    return bin_sums


@triton.jit
def _accumulate_table_gradient(
    tables: tl.tensor,
    role: tl.constexpr,
    axis: tl.constexpr,
    bin_sums: tl.tensor,
    x: tl.tensor,
    PRECISION: tl.constexpr,
) -> None:
    row, row_mask = _get_table_rows(role, axis)
    accumulator = tl.dot(tl.trans(bin_sums), x, _load_vectors(tables, row, row_mask), input_precision=PRECISION)
    tl.store(_get_vector_pointers(tables, row), accumulator, mask=row_mask[:, None])


@triton.jit(do_not_specialize=["count"])
def _compute_attention_kernel(
    qkv: tl.tensor,
    tables: tl.tensor,
    order: tl.tensor,
    spans: tl.tensor,
    positions: tl.tensor,
    output: tl.tensor,
    log_sum_exp: tl.tensor,
    count: int,
    EXPONENTIAL: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    slot, start_slot, end_slot = _load_block_spans(spans, tl.program_id(0), count)
    index, local = _load_slots(order, positions, slot, end_slot > 0, count)
    q = (_load_vectors(qkv, 3 * index, end_slot > 0) * SCALE).to(qkv.dtype.element_ty)
    max_logit = tl.full((BLOCK,), -1e30, tl.float32)
    weight_sum = tl.zeros((BLOCK,), tl.float32)
    result = tl.zeros((BLOCK, WIDTH), tl.float32)
    sums = _create_zero_sums(EXPONENTIAL)
    stop = tl.max(end_slot)
    for start in range(tl.min(tl.where(end_slot > 0, start_slot, count)), stop, BLOCK):
        key = start + tl.arange(0, BLOCK)
        key_index, remote = _load_slots(order, positions, key, key < stop, count)
        bins = _compute_bins(local, remote, 1, EXPONENTIAL)
        logits = _compute_logits(q, _load_vectors(qkv, 3 * key_index + KEY, key < stop), tables, bins, QUERY, PRECISION)
        logits = tl.where(
            (key[None, :] >= start_slot[:, None]) & (key[None, :] < end_slot[:, None]), logits, float("-inf")
        )
        previous_max = max_logit
        max_logit = tl.maximum(max_logit, tl.max(logits, 1))
        weights = tl.exp(logits - max_logit[:, None])
        rescale = tl.exp(previous_max - max_logit)
        weight_sum = weight_sum * rescale + tl.sum(weights, 1)
        v = _load_vectors(qkv, 3 * key_index + VALUE, key < stop)
        result = tl.dot(weights.to(q.dtype), v, result * rescale[:, None], input_precision=PRECISION)
        sums = sums[0] * rescale[:, None], sums[1] * rescale[:, None], sums[2] * rescale[:, None]
        sums = _accumulate_weights(sums, weights.to(q.dtype), remote, bins, EXPONENTIAL, PRECISION)
    weight_sum = tl.where(end_slot > 0, weight_sum, 1.0)
    result /= weight_sum[:, None]
    for axis in tl.static_range(3):
        bin_weights = (_gather_bin_sums(sums, local, axis, 1, EXPONENTIAL) / weight_sum[:, None]).to(q.dtype)
        row, row_mask = _get_table_rows(VALUE, axis)
        result = tl.dot(bin_weights, _load_vectors(tables, row, row_mask), result, input_precision=PRECISION)
    tl.store(_get_vector_pointers(output, index), result.to(q.dtype), mask=(slot < count)[:, None])
    tl.store(log_sum_exp + index, tl.where(end_slot > 0, max_logit + tl.log(weight_sum), 0.0), mask=slot < count)


@triton.jit(do_not_specialize=["count"])
def _compute_gradients_kernel(
    qkv: tl.tensor,
    tables: tl.tensor,
    order: tl.tensor,
    spans: tl.tensor,
    positions: tl.tensor,
    output: tl.tensor,
    log_sum_exp: tl.tensor,
    gradient: tl.tensor,
    qkv_gradient: tl.tensor,
    partial_sums: tl.tensor,
    count: int,
    ROLE: tl.constexpr,
    EXPONENTIAL: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """With `ROLE` QUERY, compute the gradients of the queries and the query and value tables; with KEY, all the
    others.
    """
    SIGN: tl.constexpr = 1 - 2 * ROLE
    dtype: tl.constexpr = qkv.dtype.element_ty
    RELOAD_TABLES: tl.constexpr = EXPONENTIAL and ROLE == QUERY and dtype != tl.float32  # hoisted, they would spill
    partial_sums += tl.program_id(0) * tl.num_programs(1) * 9 * 2 * STEPS * WIDTH
    # Values hoisted out of this loop would spill registers.
    for block in tl.range(tl.program_id(0), tl.cdiv(count, BLOCK), tl.num_programs(0), disable_licm=True):
        slot, start_slot, end_slot = _load_block_spans(spans, block, count)
        index, local = _load_slots(order, positions, slot, end_slot > 0, count)
        x = (_load_vectors(qkv, 3 * index + ROLE, end_slot > 0) * (SCALE if ROLE == QUERY else 1.0)).to(dtype)
        if ROLE == QUERY:
            output_gradient = _load_vectors(gradient, index, end_slot > 0)
            mean_weight_gradient = tl.sum(
                output_gradient.to(tl.float32) * _load_vectors(output, index, end_slot > 0).to(tl.float32), 1
            )[:, None]
            log_normalizer = tl.load(log_sum_exp + index, mask=end_slot > 0, other=0.0)[:, None]
        else:
            v = _load_vectors(qkv, 3 * index + VALUE, end_slot > 0)
        x_gradient = tl.zeros((BLOCK, WIDTH), tl.float32)
        value_gradient = tl.zeros((BLOCK, WIDTH), tl.float32)
        logit_sums = _create_zero_sums(EXPONENTIAL)
        weight_sums = _create_zero_sums(EXPONENTIAL)
        stop = tl.max(end_slot)
        first_slot = tl.min(tl.where(end_slot > 0, start_slot, count))
        for start in tl.range(first_slot, stop, BLOCK, disable_licm=RELOAD_TABLES):
            remote_slot = start + tl.arange(0, BLOCK)
            mask = remote_slot < stop
            remote_index, remote = _load_slots(order, positions, remote_slot, mask, count)
            bins = _compute_bins(local, remote, SIGN, EXPONENTIAL)
            y = (_load_vectors(qkv, 3 * remote_index + 1 - ROLE, mask) * (1.0 if ROLE == QUERY else SCALE)).to(dtype)
            if ROLE == QUERY:
                v = _load_vectors(qkv, 3 * remote_index + VALUE, mask)
                weight_gradient = tl.dot(output_gradient, tl.trans(v), input_precision=PRECISION)
            else:
                output_gradient = _load_vectors(gradient, remote_index, mask)
                mean_weight_gradient = tl.sum(
                    output_gradient.to(tl.float32) * _load_vectors(output, remote_index, mask).to(tl.float32), 1
                )[None, :]
                log_normalizer = tl.load(log_sum_exp + remote_index, mask=mask, other=0.0)[None, :]
                weight_gradient = tl.dot(v, tl.trans(output_gradient), input_precision=PRECISION)
            weight_gradient += _compute_table_products(output_gradient, tables, VALUE, bins, ROLE == QUERY, PRECISION)
            same_window = (remote_slot[None, :] >= start_slot[:, None]) & (remote_slot[None, :] < end_slot[:, None])
            weights = tl.exp(
                tl.where(
                    same_window, _compute_logits(x, y, tables, bins, ROLE, PRECISION) - log_normalizer, float("-inf")
                )
            )
            logit_gradient = (weights * (weight_gradient - mean_weight_gradient)).to(dtype)
            if dtype != tl.float32:
                x_gradient = tl.dot(logit_gradient, y, x_gradient, input_precision=PRECISION)
            logit_sums = _accumulate_weights(logit_sums, logit_gradient, remote, bins, EXPONENTIAL, PRECISION)
            if ROLE == QUERY:
                weight_sums = _accumulate_weights(weight_sums, weights.to(dtype), remote, bins, EXPONENTIAL, PRECISION)
            else:
                value_gradient = tl.dot(weights.to(dtype), output_gradient, value_gradient, input_precision=PRECISION)
            if dtype == tl.float32:  # the position of this product that avoids register spills depends on `dtype`
                x_gradient = tl.dot(logit_gradient, y, x_gradient, input_precision=PRECISION)
        for axis in tl.static_range(3):
            bin_sums = _gather_bin_sums(logit_sums, local, axis, SIGN, EXPONENTIAL).to(dtype)
            row, row_mask = _get_table_rows(ROLE, axis)
            x_gradient = tl.dot(bin_sums, _load_vectors(tables, row, row_mask), x_gradient, input_precision=PRECISION)
            _accumulate_table_gradient(partial_sums, ROLE, axis, bin_sums, x, PRECISION)
            if ROLE == QUERY:
                bin_sums = _gather_bin_sums(weight_sums, local, axis, SIGN, EXPONENTIAL).to(dtype)
                _accumulate_table_gradient(partial_sums, VALUE, axis, bin_sums, output_gradient, PRECISION)
        x_gradient *= SCALE if ROLE == QUERY else 1.0
        tl.store(
            _get_vector_pointers(qkv_gradient, 3 * index + ROLE), x_gradient.to(dtype), mask=(slot < count)[:, None]
        )
        if ROLE == KEY:
            tl.store(
                _get_vector_pointers(qkv_gradient, 3 * index + VALUE),
                value_gradient.to(dtype),
                mask=(slot < count)[:, None],
            )
        tl.debug_barrier()  # the next block reads `partial_sums` back


def compute_attention(
    qkv: Tensor, tables: Tensor, order: Tensor, spans: Tensor, positions: Tensor, exponential: bool, *outputs: Tensor
) -> None:
    """Fill `outputs`: the attention output and its log-sum-exp. See the operator in `lidarpan_ops.attention`."""
    grid = triton.cdiv(len(qkv), BLOCK.value), qkv.shape[1]
    _compute_attention_kernel[grid](
        qkv, tables, order, spans, positions, *outputs, len(qkv), exponential, _get_dot_precision(), **LAUNCH_OPTIONS
    )


def compute_attention_gradients(
    qkv: Tensor, tables: Tensor, order: Tensor, spans: Tensor, positions: Tensor, exponential: bool, *results: Tensor
) -> None:
    """`results` are the output, its log-sum-exp and its gradient, then the gradients to fill for `qkv` and `tables`."""
    grid = min(triton.cdiv(len(qkv), BLOCK.value), triton.cdiv(MAX_GRADIENT_PROGRAMS, len(tables))), len(tables)
    partial_sums = results[-1].new_zeros(grid[0], *tables.shape)
    tensors = qkv, tables, order, spans, positions, *results[:-1], partial_sums
    for role in (QUERY.value, KEY.value):
        _compute_gradients_kernel[grid](*tensors, len(qkv), role, exponential, _get_dot_precision(), **LAUNCH_OPTIONS)
    torch.sum(partial_sums, 0, out=results[-1])
