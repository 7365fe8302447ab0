"""A job for each operator, large enough for threads and for recycled outputs.

Each returns a digest of its results' bits. Nothing of surekern's or PyTorch's loads before a call.
"""

import hashlib
from functools import cache

import numpy as np


def digest(arrays):
    return hashlib.sha1(b"".join(np.asarray(each).tobytes() for each in arrays)).hexdigest()


@cache
def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def axpy():
    import surekern

    x = normal(16, 64, 3001)
    return digest([surekern.axpy(x[..., 0], x, x), *surekern.axpy_backward(x, x[..., 0], x)])


def batch_norm():
    import surekern

    x = normal(16, 64, 3001)
    y, saved = surekern.batch_norm(x, x[0, :, 0], activation="relu")
    return digest([y, *surekern.batch_norm_backward(x, x, x[0, :, 0], saved)[:3]])


def crf():
    import surekern

    model, x = surekern.LinearChainCRF(normal(17, 17)), normal(128, 300, 17)
    return digest([*model.loss_and_grad(x, x.argmin(2)), *model.decode(x)])


@cache
def layers():
    import surekern

    return surekern.FullyConnected(normal(700, 500)), surekern.Int8FullyConnected(normal(700, 500))


def fully_connected():
    import surekern

    x = normal(300, 500)
    y = surekern.fully_connected(x, normal(700, 500))
    gradients = surekern.fully_connected_backward(y, x, normal(700, 500))
    return digest([y, *gradients, *(layer(x) for layer in layers())])


JOBS = axpy, batch_norm, crf, fully_connected


def all_jobs(_=None):
    return " ".join(job() for job in JOBS)


@cache
def modules():
    import torch

    from surekern import nn

    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Linear(500, 700), nn.BatchNorm1d(64, track_running_stats=False), nn.CRF(17)


def module_results():
    import torch

    from surekern.nn.functional import axpy

    linear, norm, tagger = modules()
    rows, x, emissions = (
        torch.tensor(normal(*shape), requires_grad=True)
        for shape in [(300, 500), (16, 64, 3001), (300, 128, 17)]
    )
    outputs = linear(rows), norm(x), axpy(x[..., 0], x, x), tagger(emissions, emissions.argmin(2))
    gradients = torch.autograd.grad(outputs, (rows, x, emissions, linear.weight), outputs)
    return [each.detach() for each in (*outputs, *gradients)]


def module_jobs(_=None):
    return digest(module_results())
