"""The CRF's CPU kernels, as the registry calls them."""

import numpy as np

from surekern.core.numbers import FLOAT32, FLOAT64, Array
from surekern.cpu.scratch import with_scratch
from surekern.ops.crf.cpu import covariances, direct, viterbi, viterbi_lanes
from surekern.ops.crf.cpu.batch import Batch
from surekern.ops.crf.cpu.paths import NO_LABELS, sum_paths
from surekern.ops.crf.cpu.planning import plan
from surekern.ops.crf.cpu.ranking import n_best
from surekern.ops.crf.cpu.results import Request

_EMPTY = {dtype: np.empty(0, dtype) for dtype in (FLOAT32, FLOAT64)}


def _batch(emissions: Array, scores: Array, rows: Array, offsets: Array) -> Batch:
    return Batch(emissions, scores, rows, offsets, scores.shape[1])


def _fill_skipped(batch: Batch, result: Array, value: int) -> None:
    if len(batch.rows) < len(batch.emissions):
        result.fill(value)


def crf(*arguments: Array, out: tuple[Array]) -> None:
    (loss,), none = out, _EMPTY[arguments[1].dtype]
    request = Request(arguments[4], none, np.empty(len(loss)), loss, none, none)
    sum_paths(_batch(*arguments[:4]), request)


def crf_backward(*arguments: Array, out: tuple[Array, Array, Array]) -> None:
    batch = _batch(*arguments[:4])
    _fill_skipped(batch, out[1], 0)
    sum_paths(batch, Request(arguments[4], arguments[5], np.empty(len(out[0])), *out))


def crf_partition(*arguments: Array, out: tuple[Array]) -> None:
    none = _EMPTY[arguments[1].dtype]
    sum_paths(_batch(*arguments), Request(NO_LABELS, none, out[0], none, none, none))


def crf_marginals(*arguments: Array, out: tuple[Array, Array]) -> None:
    batch, (log_z, marginals), none = _batch(*arguments), out, _EMPTY[arguments[1].dtype]
    _fill_skipped(batch, marginals, 0)
    sum_paths(batch, Request(NO_LABELS, none, log_z, none, marginals, none))


def crf_marginals_backward(*arguments: Array, out: tuple[Array, Array]) -> None:
    batch = _batch(*arguments[:4])
    crf_marginals(*arguments[:4], out=(np.empty(len(batch.offsets) - 1), out[0]))
    covariances.find(batch, arguments[4], *out)


def crf_decode(*arguments: Array, out: tuple[Array, Array]) -> None:
    batch = _batch(*arguments)
    _fill_skipped(batch, out[0], -1)
    in_lanes, team, order = plan(batch, 1)
    method = viterbi_lanes.decode if in_lanes else viterbi.decode
    failures = with_scratch(method[batch.emissions.dtype], team, batch, order, *out)
    if failures and batch.scores.dtype != FLOAT64:
        crf_decode(*batch.in_float64()[:4], out=out)


def crf_n_best(*arguments: Array, out: tuple[Array, Array]) -> None:
    tags, score = out
    tags.fill(-1)
    score.fill(-np.inf)
    n_best(_batch(*arguments), tags, score)


vars(crf)["direct"] = direct.loss
vars(crf_backward)["direct"] = direct.gradients
vars(crf_partition)["direct"] = direct.log_partition
vars(crf_marginals)["direct"] = direct.marginals
vars(crf_decode)["direct"] = direct.decode
