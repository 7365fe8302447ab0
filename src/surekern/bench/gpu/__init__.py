"""The workloads on a GPU, through `surekern.nn`."""

from functools import partial
from typing import Any

import torch

from surekern.bench.workload import Job, seconds


def machine() -> dict[str, Any]:
    import triton

    return {
        "gpu": torch.cuda.get_device_name(),
        "pytorch": str(torch.__version__),
        "triton": triton.__version__,
        "cudnn": torch.backends.cudnn.version(),
        "copy_gb_per_second": round(2e-9 * (1 << 28) / seconds_to_copy(1 << 28)),
    }


def _replay(graph: torch.cuda.CUDAGraph, result: Any, job: Job) -> Any:
    """The job is kept for the tensors that it holds and the graph reads."""
    graph.replay()
    return result


def captured(job: Job) -> Job:
    """Return a job that replays another's kernels, without the host's work between them."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        job()
        graph.capture_begin()
        result = job()
        graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return partial(_replay, graph, result, job)


def seconds_to_copy(size: int) -> float:
    """Return the time for a kernel to read and write `size` bytes, among others in a graph."""
    source, to = torch.ones(2, size // 4, device="cuda")
    copies = captured(lambda: [torch.neg(source, out=to) for _ in range(4)])
    return seconds(copies, torch.cuda.synchronize) / 4
