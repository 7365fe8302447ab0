"""nn.CRF beside pytorch-crf, on a GPU."""

from collections.abc import Iterator

import numpy as np
import torch

from surekern.bench.crf import shapes
from surekern.bench.crf.batches import Shape, draw, verifiers
from surekern.bench.crf.peers import module_jobs, pytorch_crf
from surekern.bench.workload import Target, Workload
from surekern.nn import CRF

TRAINING = Target("GPU nn.CRF, loss and backward", 100, 1, 15, passes=2)
DECODING = Target("GPU nn.CRF.decode", 100, 1, 15)


def _workloads(shape: Shape, fresh: bool, rng: np.random.Generator) -> Iterator[Workload]:
    batch = draw(shape, rng)
    ours = module_jobs(CRF(shape.tags, constraints=batch.constraints).cuda(), batch, batch.packed)
    verify, verify_paths = verifiers(batch)
    checks = lambda d_x: verify(d_x[:, 0].numpy(force=True)), verify_paths
    peers, tiny, wait = pytorch_crf(batch, "cuda"), batch.is_tiny, torch.cuda.synchronize
    for target, job, check, peer in zip((TRAINING, DECODING), ours, checks, peers, strict=True):
        yield Workload(target, str(shape), fresh, job, check, peer, tiny=tiny, wait=wait)


def workloads(seed: int, fresh: int) -> Iterator[Workload]:
    rng = np.random.default_rng(seed)
    for shape, is_fresh in shapes(seed, fresh):
        yield from _workloads(shape, is_fresh, rng)
