"""Modules on large tensors, among threads, workers and those who manage a tensor's storage."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support import jobs

torch = pytest.importorskip("torch")

from surekern import nn  # noqa: E402


def test_eight_threads_share_the_modules():
    expected = jobs.module_jobs()
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(jobs.module_jobs, range(8))) == {expected}


@pytest.mark.filterwarnings("ignore:.*fork.*", "ignore:This DataLoader")
def test_workers_send_recycled_outputs_through_shared_memory():
    expected = jobs.module_jobs()
    loader = torch.utils.data.DataLoader(
        range(3),
        num_workers=2,
        collate_fn=lambda _: jobs.module_results(),
        multiprocessing_context="fork",
        timeout=300,
    )
    assert {jobs.digest(results) for results in list(loader)} == {expected}


def test_outputs_keep_their_values_in_shared_memory_and_as_bare_storage():
    expected = jobs.module_jobs()
    shared = [each.share_memory_() for each in jobs.module_results()]
    bare = [(each.untyped_storage(), each.shape, each.stride()) for each in jobs.module_results()]
    for each in jobs.module_results():
        each.zero_()
    assert jobs.digest(shared) == expected
    assert jobs.digest(torch.empty(0).set_(s, 0, *form) for s, *form in bare) == expected


def tagged(module, x):
    tags = torch.zeros(x.shape[:2], dtype=torch.long)
    return module(x, tags) + module.marginals(x).sum() + len(module.decode(x))


CALLS = {
    "crf": (lambda: nn.CRF(4), tagged),
    "batch_norm": (lambda: nn.BatchNorm1d(4), lambda module, x: module(x)),
    "axpy": (lambda: nn.Linear(4, 4), lambda module, x: nn.functional.axpy(module.weight, x, x)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CALLS)
def test_arguments_can_still_be_freed_as_fsdp_does_and_are_then_refused(name, dtype):
    make, call = CALLS[name]
    module, x = make().to(dtype), torch.randn(4, 4, 4, dtype=dtype, requires_grad=True)
    call(module, x).sum().backward()
    assert all(each.untyped_storage().resizable() for each in (x, *module.parameters()))
    x.untyped_storage().resize_(0)
    with pytest.raises((RuntimeError, TypeError), match=r"freed|kernel needs"):
        call(module, x)
