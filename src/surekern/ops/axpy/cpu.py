"""Axpy's CPU kernels. They are bound by memory, so each array is visited once, in order.

A *plane* is one channel of one sample, channels-first. A *pixel* is one position's channels,
channels-last. Planes of one element are taken as pixels, whose vectors span channels. To stream, a
run begins with a *head* that ends on a vector boundary.

Each kernel has a form `direct`. That takes x's type, shape and layout, and returns a function of
the kernel's arguments and outputs.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from surekern.core.arrays import CHANNELS_LAST, layout_of
from surekern.core.numbers import Array, DType
from surekern.cpu.compiler import helper, kernel
from surekern.cpu.emit import Function
from surekern.cpu.launch import even_task, launch, workers_of
from surekern.cpu.maths import divided_up
from surekern.cpu.memory import BUNDLE, leading, load, load_bundle, same_start, store
from surekern.cpu.scratch import Scratch, carve, on_stack, padded, with_scratch
from surekern.cpu.streaming import STREAM_FROM_BYTES, can_stream, fence, store_whole
from surekern.cpu.team import Team, team_for
from surekern.cpu.types import In, Out, Real, Stored, Vector
from surekern.cpu.vector import fma, lanes_of, splat, sum_across, where

_NS_PER_BYTE = 0.05
# Short pixels are joined into runs of up to this many elements, with the scales repeated to match.
_RUN_SIZE = 512
# A ragged end among streamed stores costs what streaming saves on half this much. Tuned on Zen 3.
_STREAMED_RUN = 2048
# No float32 sum has more terms than this before it goes into a float64 one.
_MAX_TERMS = 256


def axpy(scale: Array, x: Array, bias: Array, *, out: tuple[Array]) -> None:
    _forward_for(x.dtype, x.shape, layout_of(x))(scale, x, bias, *out)


def axpy_backward(dy: Array, scale: Array, x: Array, *, out: tuple[Array, Array]) -> None:
    if x.size:
        _backward_for(x.dtype, x.shape, layout_of(x))(dy, scale, x, *out)
    else:
        out[0].fill(0)


def _costs(dtype: DType, shape: tuple[int, ...]) -> tuple[float, bool]:
    """Return about how many nanoseconds one core takes, and whether streaming pays."""
    size = math.prod(shape) * dtype.itemsize
    return size * _NS_PER_BYTE, 3 * size > STREAM_FROM_BYTES


@lru_cache(maxsize=1024)
def _forward_for(dtype: DType, shape: tuple[int, ...], layout: str) -> Function:
    run, (work, streaming), last = _forward[dtype], _costs(dtype, shape), layout == CHANNELS_LAST
    return lambda *arrays: run(team_for(work), arrays, shape[1], last, streaming)


@lru_cache(maxsize=1024)
def _backward_for(dtype: DType, shape: tuple[int, ...], layout: str) -> Function:
    run, (work, streaming), last = _backward[dtype], _costs(dtype, shape), layout == CHANNELS_LAST
    return lambda *arrays: with_scratch(run, team_for(work), arrays, shape[1], last, streaming)


vars(axpy)["direct"] = _forward_for
vars(axpy_backward)["direct"] = _backward_for


@helper
def _streams(run: int, sample: int, output: Out[Stored]) -> bool:
    """Say whether to go round the caches, given the sizes of a run and of a sample's runs."""
    is_whole = (run | sample) & (lanes_of(output) - 1) == 0
    return can_stream(output) and (is_whole or run >= _STREAMED_RUN)


@helper
def _pixels_in_run(channels: int, pixels: int, lanes: int) -> int:
    count = max(1, min(_RUN_SIZE // channels, pixels // 8))
    # A multiple of this leaves the run without a tail.
    unit = lanes // min(channels & -channels, lanes)
    return count if count < unit else count - count % unit


@helper
def _repeat(scale: In[Stored], channels: int, count: int, run: Out[Real]) -> None:
    """Fill `run` with a sample's scales `count` times. It needs a vector's worth of slack."""
    for pixel in range(count):
        for c in range(0, channels, lanes_of(run)):
            store(run, pixel * channels + c, load(scale, c, channels - c))


class _Forward(NamedTuple):
    scale: In[Stored]
    x: In[Stored]
    bias: In[Stored]
    y: Out[Stored]


@kernel
def _forward(team: Team, arrays: _Forward, channels: int, last: bool, streaming: bool) -> None:
    # One share each: finer ones cost a quarter of the speed, as threads then meet in a page.
    tasks = workers_of(team) if len(arrays.x) else 0
    # What has just been read is in the cache already.
    streaming &= not (same_start(arrays.y, arrays.x) or same_start(arrays.y, arrays.bias))
    if last or len(arrays.x) == len(arrays.scale):
        launch(team, _forward_pixels, tasks, tasks, arrays, channels, streaming)
    else:
        launch(team, _forward_planes, tasks, tasks, arrays, streaming and can_stream(arrays.y))


@even_task
def _forward_planes(task: int, worker: int, tasks: int, arrays: _Forward, streaming: bool) -> None:
    """Vectors run on across the ends of planes, so only the array's end has a tail."""
    scale, x, bias, y = arrays
    lanes, size, share = lanes_of(x), len(x) // len(scale), padded(x, divided_up(len(x), tasks))
    i, high = task * share, min((task + 1) * share, len(x))
    plane = i // size
    end = (plane + 1) * size
    while i < high:
        factor, stop = splat(x, scale[plane]), min(end, high) - lanes
        while i + (BUNDLE - 1) * lanes < stop:
            result = fma(factor[0], load_bundle(x, i, True), load_bundle(bias, i, True))
            store_whole(y, i, result, streaming, True)
            i += BUNDLE * lanes
        while i < stop:
            store_whole(y, i, fma(factor, load(x, i), load(bias, i)), streaming)
            i += lanes
        while end <= i + lanes and end < len(x):
            plane += 1
            factor = where(leading(factor, end - i), factor, scale[plane])
            end += size
        _forward_vector(factor, x[i:], bias[i:], y[i:], high - i, streaming)
        i += lanes
    fence(streaming)


@even_task
def _forward_pixels(
    task: int, worker: int, tasks: int, arrays: _Forward, channels: int, streaming: bool
) -> None:
    scale, x, bias, y = arrays
    lanes, pixels, total = lanes_of(x), len(x) // len(scale), len(x) // channels
    joined, run = _pixels_in_run(channels, pixels, lanes), on_stack(x, _RUN_SIZE + lanes)
    # With one pixel a sample, the scales lie as x does.
    width = channels if pixels > 1 else len(x)
    streaming = streaming and _streams(joined * width, pixels * width, y)
    # Streamed shares start on a vector boundary.
    whole = -lanes if streaming else -1
    i = (task * total // tasks & whole) * channels
    high = (task + 1) * total // tasks & whole if task + 1 < tasks else total
    while i < high * channels:
        n = i // (pixels * width)
        factors, end = scale[n * width :], min(high * channels, (n + 1) * pixels * width)
        if joined > 1:
            _repeat(factors, channels, joined, run)
        factors = factors[i % width :]
        while i < end:
            size = min(joined * width, end - i)
            head = min(-i & (lanes - 1), size) if streaming else 0
            if joined > 1:
                _forward_run(run, x[i:], bias[i:], y[i:], head, size, streaming)
            else:
                _forward_run(factors, x[i:], bias[i:], y[i:], head, size, streaming)
            i += size
    fence(streaming)


@helper
def _forward_run(
    factors: In[Real],
    x: In[Stored],
    bias: In[Stored],
    y: Out[Stored],
    head: int,
    size: int,
    streaming: bool,
) -> None:
    lanes = lanes_of(x)
    if head:
        _forward_vector(load(factors, 0, head), x, bias, y, head, False)
    bundled = size - ((size - head) & (BUNDLE * lanes - 1))
    for i in range(head, bundled, BUNDLE * lanes):
        result = fma(load_bundle(factors, i), load_bundle(x, i), load_bundle(bias, i))
        store_whole(y, i, result, streaming)
    for i in range(bundled, size, lanes):
        _forward_vector(load(factors, i, size - i), x[i:], bias[i:], y[i:], size - i, streaming)


@helper
def _forward_vector(
    factor: Vector, x: In[Stored], bias: In[Stored], y: Out[Stored], count: int, streaming: bool
) -> None:
    if count >= lanes_of(x):
        store_whole(y, 0, fma(factor, load(x, 0), load(bias, 0)), streaming)
    else:
        store(y, 0, fma(factor, load(x, 0, count), load(bias, 0, count)), count)


class _Backward(NamedTuple):
    dy: In[Stored]
    scale: In[Stored]
    x: In[Stored]
    d_scale: Out[Stored]
    dx: Out[Stored]


class _Parts(NamedTuple):
    """The parts of each sample's positions. The shape alone sets them, and so the sums' order."""

    number: int
    size: int
    sums: Out[np.float64]
    """(number, N, C), or empty if one part goes straight to d_scale."""
    streaming: bool


@kernel
def _backward(
    scratch: Scratch, team: Team, arrays: _Backward, channels: int, last: bool, streaming: bool
) -> int:
    d_scale = arrays.d_scale
    lanes, positions = lanes_of(d_scale), len(arrays.x) // len(d_scale)
    by_pixels, joined = last or positions == 1, _pixels_in_run(channels, positions, lanes)
    size = _MAX_TERMS * (joined if by_pixels else 2 * lanes)
    count = divided_up(positions, size)
    sums, used = carve(scratch, 0, np.float64, count * len(d_scale) if count > 1 else 0)
    run_size = padded(d_scale, joined * channels + lanes) if by_pixels else 0
    runs, used = carve(scratch, used, d_scale, 2 * workers_of(team) * run_size)
    if used > len(scratch):
        return -used

    run, sample = (joined * channels, positions * channels) if by_pixels else (positions, 0)
    streaming = streaming and _streams(run, sample, arrays.dx)
    parts, tasks = _Parts(count, size, sums, streaming), workers_of(team)
    if by_pixels:
        launch(team, _backward_pixels, tasks, tasks, arrays, channels, parts, runs, run_size)
    else:
        launch(team, _backward_planes, tasks, tasks, arrays, parts)
    for i in range(0, len(d_scale) if count > 1 else 0, lanes_of(sums)):
        total = splat(sums, 0)
        for part in range(count):
            total += load(sums, part * len(d_scale) + i, len(d_scale) - i)
        store(d_scale, i, total, len(d_scale) - i)
    return 0


@helper
def _backward_vector(
    factor: Vector, arrays: _Backward, i: int, count: int, total: Vector, streaming: bool
) -> Vector:
    """Write up to a vector of dx, and add its products to `total`."""
    gradient = load(arrays.dy, i, count)
    total = fma(gradient, load(arrays.x, i, count), total)
    if count >= lanes_of(factor):
        store_whole(arrays.dx, i, factor * gradient, streaming)
    else:
        store(arrays.dx, i, factor * gradient, count)
    return total


@even_task
def _backward_planes(task: int, worker: int, tasks: int, arrays: _Backward, parts: _Parts) -> None:
    (dy, scale, x, d_scale, dx), streaming = arrays, parts.streaming
    lanes, size, total = lanes_of(x), len(x) // len(scale), parts.number * len(scale)
    low, high = task * total // tasks, (task + 1) * total // tasks
    plane, part = low // parts.number, low % parts.number
    for _ in range(low, high):
        i = plane * size + part * parts.size
        end, factor = min(i + parts.size, (plane + 1) * size), splat(x, scale[plane])
        even = odd = splat(x, 0)
        if streaming:
            head = min(-i & (lanes - 1), end - i)
            odd = _backward_vector(factor, arrays, i, head, odd, False)
            i += head
        while i + 2 * lanes <= end:
            first, second = load(dy, i), load(dy, i + lanes)
            even, odd = fma(first, load(x, i), even), fma(second, load(x, i + lanes), odd)
            store_whole(dx, i, factor * first, streaming)
            store_whole(dx, i + lanes, factor * second, streaming)
            i += 2 * lanes
        while i < end:
            even = _backward_vector(factor, arrays, i, end - i, even, streaming)
            i += lanes
        if parts.number > 1:
            parts.sums[part * len(scale) + plane] = sum_across(even + odd)[0]
        else:
            d_scale[plane] = sum_across(even + odd)[0]
        plane, part = (plane, part + 1) if part + 1 < parts.number else (plane + 1, 0)
    fence(streaming)


@even_task
def _backward_pixels(
    task: int,
    worker: int,
    tasks: int,
    arrays: _Backward,
    channels: int,
    parts: _Parts,
    runs: Out[Real],
    run_size: int,
) -> None:
    _, scale, x, d_scale, _ = arrays
    lanes, pixels, total = lanes_of(x), len(x) // len(scale), parts.number * len(scale) // channels
    joined = parts.size // _MAX_TERMS
    factors, products = runs[2 * worker * run_size :], runs[(2 * worker + 1) * run_size :]
    for unit in range(task * total // tasks, (task + 1) * total // tasks):
        n, part = unit // parts.number, unit % parts.number
        _repeat(scale[n * channels :], channels, joined, factors)
        start = (n * pixels + part * parts.size) * channels
        end = min(start + parts.size * channels, (n + 1) * pixels * channels)
        for k in range(0, joined * channels, lanes):
            store(products, k, splat(x, 0))
        for i in range(start, end, joined * channels):
            size = min(joined * channels, end - i)
            _backward_run(factors, arrays, i, size, products, parts.streaming)
        for c in range(0, channels, lanes):
            column = load(products, c)
            for pixel in range(1, joined):
                column += load(products, pixel * channels + c)
            if parts.number > 1:
                store(parts.sums, part * len(scale) + n * channels + c, column, channels - c)
            else:
                store(d_scale, n * channels + c, column, channels - c)
    fence(parts.streaming)


@helper
def _backward_run(
    factors: In[Real], arrays: _Backward, i: int, size: int, products: Out[Real], streaming: bool
) -> None:
    """The factors and products have a vector's worth of slack."""
    dy, x, dx, lanes = arrays.dy[i:], arrays.x[i:], arrays.dx[i:], lanes_of(products)
    head = min(-i & (lanes - 1), size) if streaming else 0
    if head:
        store(
            products,
            0,
            _backward_vector(load(factors, 0), arrays, i, head, load(products, 0), False),
        )
    bundled = size - ((size - head) & (BUNDLE * lanes - 1))
    for k in range(head, bundled, BUNDLE * lanes):
        gradients = load_bundle(dy, k)
        store(products, k, fma(gradients, load_bundle(x, k), load_bundle(products, k)))
        store_whole(dx, k, load_bundle(factors, k) * gradients, streaming)
    for k in range(bundled, size, lanes):
        factor, total = load(factors, k), load(products, k)
        store(products, k, _backward_vector(factor, arrays, i + k, size - k, total, streaming))
