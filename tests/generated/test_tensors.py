"""surekern.nn, forward and backward. Arguments are drawn as arrays, and then made tensors."""

import numpy as np
import pytest
from support.arguments import HUGE, Draw, is_huge, spoilt, with_few_paths
from support.verdict import assert_clear, assert_same, for_many_draws, outcome

import surekern

torch = pytest.importorskip("torch")

from surekern import nn  # noqa: E402
from surekern.core.tensors import to_tensor  # noqa: E402

WRITTEN = {"running_mean", "running_var"}
# The words of PyTorch's and pytorch-crf's messages, which ours repeat.
OTHER_NAMES = {"input", "channel", "tags", "emissions", "transitions", "running_mean", "x"}


def axpy(draw):
    shape = draw.shape(3, 4, 5)
    given = {"scale": draw.floats(*shape[:2]), "x": draw.floats(*shape)}
    return nn.functional.axpy, given | {"bias": draw.floats(*shape)}


def holding(module, **tensors):
    """Put tensors in a module as they are, as `.data =` and `functional_call` can."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            continue
        (module._buffers if name in WRITTEN else module._parameters)[name] = tensor
    return module


def batch_norm(draw):
    shape, dtype = draw.shape(2, 3, 4, 5), draw.one(None, "float32")
    dtype = None if draw.dtype == "float64" else dtype
    given = {name: draw.floats(shape[1], dtype=dtype, low=1) for name in sorted(WRITTEN)}
    given |= {name: draw.floats(shape[1], dtype=dtype) for name in ("weight", "bias")}
    given |= {"input": draw.floats(*shape), "eps": 0.123, "momentum": 0.3}
    given |= {"training": draw.sometimes()} | draw.maybe(
        mask=lambda: draw.mask(shape[0], *shape[2:]),
        residual=lambda: draw.floats(*shape),
        activation=lambda: "relu",
    )

    def call(running_mean, running_var, weight, bias, eps, momentum, training, **rest):
        kind = (nn.SyncBatchNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)[len(shape) - 2]
        module = kind(1, eps, momentum).train(training is not False)
        holding(module, running_mean=running_mean, running_var=running_var)
        return holding(module, weight=weight, bias=bias)(**rest)

    return draw.one(nn.functional.batch_norm, call), given


def crf(draw):
    method = draw.one("forward", "forward", "decode", "decode_padded", "n_best", "marginals")
    shape, k, batch_first = draw.shape(2), draw.one(3, 1, 2, 9, 17), draw.sometimes()
    given = {"transitions": draw.floats(k, k), "start_transitions": draw.floats(k)}
    given |= {"num_tags": k, "emissions": draw.floats(*shape, k)}
    given |= draw.maybe(mask=lambda: draw.mask(*shape))
    if method == "forward":
        given["tags"] = draw.integers(shape, 0, k, draw.one("int64", "int8", "uint8"))
        given["reduction"] = draw.one("sum", "none", "mean", "token_mean")

    def call(num_tags, transitions, start_transitions, **rest):
        module = nn.CRF(num_tags, batch_first)
        for parameter in module.parameters():
            torch.nn.init.zeros_(parameter)
        holding(module, transitions=transitions, start_transitions=start_transitions)
        return getattr(module, method)(**with_few_paths(rest))

    return call, given | [{}, {"n": 3}][method == "n_best"]


def linear(draw):
    (n, k), batch = draw.shape(2), draw.shape(1, 0, 2)
    given = {"input": draw.floats(*batch, k), "weight": draw.floats(n, k), "bias": draw.floats(n)}

    def call(input, **parameters):
        module = nn.Linear(1, 1, bias=False)
        module.least_work = 0
        torch.nn.init.ones_(module.weight)
        return holding(module, **parameters)(input)

    return call, given


def frozen(draw):
    n, k, int8 = draw.one(3, 1, 40), draw.one(4, 1, 70), draw.sometimes()
    layer, dtype = torch.nn.Linear(k, n), getattr(torch, draw.dtype)
    layer.weight.data = torch.tensor(draw.rng.normal(size=(n, k)))

    def call(input):
        with torch.no_grad():
            return nn.freeze(torch.nn.Sequential(layer).to(dtype), int8=int8)(input)

    return call, {"input": draw.floats(*draw.shape(1, 0, 2), k)}


SUBJECTS = [axpy, batch_norm, crf, linear, frozen]


def as_tensor(value, written):
    """Return a tensor with the array's zero strides, or what PyTorch has no type for as it is."""
    if not isinstance(value, np.ndarray) or np.ma.isMA(value):
        return value
    one_each = value[tuple(slice(None if stride else 1) for stride in value.strides)]
    try:
        tensor = to_tensor(np.array(one_each)).expand(value.shape)
    except TypeError:
        return value
    return tensor.contiguous() if written and not is_huge(value) else tensor


def _unaligned(tensor):
    memory = bytearray(tensor.nbytes + 16)
    twin = torch.frombuffer(memory, dtype=tensor.dtype, offset=1, count=tensor.numel() or 1)
    return twin[: tensor.numel()].view(tensor.shape).copy_(tensor)


def disguised(tensor, draw):
    axes = draw.rng.permutation(tensor.dim()).tolist()
    ways = [lambda t: t, _unaligned, lambda t: torch.stack([t, t], -1)[..., 1]]
    ways += [lambda t: t.permute(axes).contiguous().permute(np.argsort(axes).tolist())]
    ways += [lambda t: torch.stack([t, t])[1]]
    ways += [lambda t: (-t)._neg_view()] * tensor.is_floating_point()
    ways += [lambda t: t.movedim(1, -1).contiguous().movedim(-1, 1)] * (tensor.dim() > 2)
    return draw.pick(ways)(tensor)


def foreign(tensor, draw):
    """Return a tensor whose memory is not what its shape says."""
    ways = [lambda t: t.to("meta"), lambda t: torch._efficientzerotensor(t.shape, dtype=t.dtype)]
    if tensor.dim() and tensor.dtype is torch.float32:
        ways += [torch.Tensor.to_sparse, torch.Tensor.to_mkldnn]
    return draw.pick(ways)(tensor.contiguous())


def is_dense(value):
    return (
        isinstance(value, torch.Tensor)
        and value.layout is torch.strided
        and value.is_cpu
        and max(value.shape, default=0) < HUGE
    )


def plain(value):
    return torch.empty(value.shape, dtype=value.dtype).copy_(value) if is_dense(value) else value


def arrays(value):
    if isinstance(value, list | tuple):
        return list(map(arrays, value))
    if not isinstance(value, torch.Tensor):
        return value
    if not is_dense(value):
        return None
    value = plain(value.detach())
    return (value.float() if value.dtype is torch.bfloat16 else value).numpy()


def with_gradients(function, training):
    def call(**given):
        leaves = [
            value.requires_grad_()
            for name, value in given.items()
            if training and is_dense(value) and value.is_floating_point() and value.dim()
            if name not in WRITTEN | {"mask"}
        ]
        y = function(**given)
        if not (is_dense(y) and y.requires_grad and leaves):
            return y
        dy = torch.arange(y.numel()).view(y.shape) % 5 - 2
        return y, torch.autograd.grad(y, leaves, dy.to(y.dtype), allow_unused=True)

    return call


def trial(subject, random):
    function, given = subject(draw := Draw(random))
    function, strange = with_gradients(function, draw.sometimes()), []
    for name in draw.victims(given):
        if name not in WRITTEN and draw.sometimes(5):
            strange.append(name)
        else:
            given[name] = spoilt(given[name], draw)
    huge = any(map(is_huge, given.values()))
    given = {name: as_tensor(value, name in WRITTEN) for name, value in given.items()}
    for name in [name for name in given if is_dense(given[name])]:
        given[name] = (foreign if name in strange else disguised)(given[name], draw)
    before, copies = ({name: plain(value) for name, value in given.items()} for _ in range(2))

    actual = outcome(function, given)
    failed = isinstance(actual, Exception)
    for name, value in given.items():
        if is_dense(value) and (failed or name not in WRITTEN):
            assert arrays(value).tobytes() == arrays(before[name]).tobytes(), f"{name} changed"
    # PyTorch words the errors for Linear, for a module's rank, and for other kinds of tensor.
    if failed and (subject is linear or strange or "D input" in str(actual)):
        assert isinstance(actual, TypeError | ValueError | RuntimeError | MemoryError), actual
    elif failed and not (huge and "allocate" in str(actual)):
        assert_clear(actual, set(given) | OTHER_NAMES, (TypeError, ValueError, RuntimeError))
    if huge or (failed and strange) or any(getattr(v, "is_meta", 0) for v in given.values()):
        return
    with surekern.force_kernel("reference"):
        expected = outcome(function, copies)
    if failed or isinstance(expected, Exception):
        # Whether PyTorch takes a bias of two axes depends on strides.
        assert type(actual) is type(expected) or subject is linear, (actual, expected)
        return
    types = [str(each.dtype).removeprefix("torch.") for each in given.values() if is_dense(each)]
    assert_same(
        arrays([actual, *map(given.get, WRITTEN)]),
        arrays([expected, *map(copies.get, WRITTEN)]),
        ["float32", *types],
    )


@pytest.mark.parametrize("subject", SUBJECTS)
@for_many_draws
@pytest.mark.slow
def test_the_references_result_or_a_clear_error(subject, random):
    trial(subject, random)
