"""nn.CRF beside pytorch-crf and the NumPy interface."""

import inspect
import re
from contextlib import nullcontext

import numpy as np
import pytest

import surekern

torch = pytest.importorskip("torch")
torchcrf = pytest.importorskip("torchcrf")
CRF, close = surekern.nn.CRF, torch.testing.assert_close
BIO = surekern.tagging_constraints(["O", "B-a", "I-a", "B-b", "I-b"], "BIO")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pair(batch_first=False):
    theirs, ours = torchcrf.CRF(5, batch_first), CRF(5, batch_first)
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours


def batch(sequences=4, steps=7, batch_first=False, dtype=torch.float32):
    mask = torch.arange(steps)[:, None] < torch.randint(1, steps + 1, (sequences,))
    tensors = torch.randn(steps, sequences, 5, dtype=dtype), torch.randint(5, mask.shape), mask
    x, tags, mask = (t.transpose(0, 1).contiguous() if batch_first else t for t in tensors)
    return x.requires_grad_(), tags, mask


def gradients(module, x, result, upstream=None):
    return torch.autograd.grad(result, [x, *module.parameters()], upstream)


def test_it_is_built_like_pytorch_crf():
    modules = []
    for kind in torchcrf.CRF, CRF:
        torch.manual_seed(1)
        modules.append(kind(5, batch_first=True))
    theirs, ours = modules
    assert (repr(ours), ours.num_tags, ours.batch_first) == (repr(theirs), 5, True)
    close(list(ours.state_dict().values()), list(theirs.state_dict().values()), rtol=0, atol=0)
    assert list(CRF(5, constraints=BIO).state_dict()) == list(theirs.state_dict())
    for name in "forward", "decode":
        a, b = (inspect.signature(getattr(m, name)).parameters.values() for m in modules)
        assert [(p.name, p.default) for p in a] == [(p.name, p.default) for p in b]


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "token_mean"])
@pytest.mark.parametrize("mask_type", [None, torch.bool, torch.uint8])
@pytest.mark.parametrize("sequences", [3, 40])
def test_results_equal_pytorch_crfs(batch_first, reduction, mask_type, sequences):
    (theirs, ours), (x, tags, mask) = pair(batch_first), batch(sequences, batch_first=batch_first)
    mask = mask_type and mask.to(mask_type)
    expected, actual = (module(x, tags, mask, reduction) for module in (theirs, ours))
    close(actual, expected, rtol=1e-6, atol=2e-7)
    with torch.no_grad():
        close(ours(x, tags, mask, reduction), actual)
    upstream = torch.randn_like(actual)
    close(gradients(ours, x, actual, upstream), gradients(theirs, x, expected, upstream))
    assert ours.decode(x, mask) == theirs.decode(x, mask)


@pytest.mark.parametrize(
    "call",
    [
        lambda crf, x, tags: type(crf)(0),
        lambda crf, x, tags: crf(x[0], tags),
        lambda crf, x, tags: crf(x[..., :3], tags),
        lambda crf, x, tags: crf(x, tags[1:]),
        lambda crf, x, tags: crf(x, tags, tags.T > -1),
        lambda crf, x, tags: crf(x, tags, reduction="max"),
        lambda crf, x, tags: crf.decode(x[0]),
        lambda crf, x, tags: crf.decode(x[..., :3]),
        lambda crf, x, tags: crf.decode(x, tags[1:] > -1),
    ],
)
def test_errors_equal_pytorch_crfs(call):
    (theirs, ours), (x, tags, _) = pair(), batch()
    with pytest.raises(ValueError, match=r".") as expected:
        call(theirs, x, tags)
    with pytest.raises(ValueError, match=f"^{re.escape(str(expected.value))}$"):
        call(ours, x, tags)


def test_other_errors():
    crf, (x, tags, mask) = CRF(5), batch()
    for arguments, name in [
        ((x.long(), tags), "emissions"),
        ((x, tags.float()), "tags"),
        ((x, tags.tolist()), "tags"),
        ((x, tags, [1]), "mask"),
    ]:
        with pytest.raises(TypeError, match=name):
            crf(*arguments)
    tags[2, 1] = 5
    with pytest.raises(ValueError, match="tags has 5 at sequence 1, step 2"):
        crf(x, tags)
    with pytest.raises(ValueError, match=r"only 0 and 1.* at sequence 0, step 0"):
        crf.decode(x, -1e4 * mask)
    with pytest.raises(ValueError, match="constraints are for 5 tags"):
        CRF(4, constraints=BIO)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("target", [None, "torch", "reference"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_holes_unknown_tags_and_constraints_as_in_numpy(batch_first, target, dtype):
    crf, (x, _, _) = CRF(5, batch_first, constraints=BIO), batch(batch_first=True, dtype=dtype)
    mask = torch.rand(4, 7) < 0.6
    mask[0], mask[1, 0] = False, False
    start, end, transitions = (p.detach().numpy() for p in crf.parameters())
    plain, scores = (
        surekern.LinearChainCRF(transitions, start, end, constraints=crf.constraints),
        x.detach().float().numpy(),
    )
    tags = torch.tensor(plain.decode(-scores, mask=mask).tags).masked_fill(
        torch.rand(4, 7) < 0.3, -100
    )
    expected, best = plain.loss_and_grad(scores, tags, mask=mask), plain.decode(scores, mask=mask)

    def flip(tensor):
        return tensor if batch_first else tensor.transpose(0, 1)

    with surekern.force_kernel(target) if target else nullcontext():
        loss = -crf(flip(x), flip(tags), flip(mask))
        close(loss, torch.tensor(expected.loss.sum()))
        wanted = (
            torch.tensor(expected.emissions).to(dtype),
            *map(torch.tensor, (expected.start, expected.end, expected.transitions)),
        )
        close(gradients(crf, x, loss), wanted)
        close(
            flip(crf.marginals(flip(x), flip(mask))),
            torch.tensor(plain.marginals(scores, mask=mask)),
        )
        close(flip(crf.decode_padded(flip(x), flip(mask))), torch.tensor(best.tags))
        assert crf.decode(flip(x), flip(mask)) == [row[row >= 0].tolist() for row in best.tags]
        ranked = crf.n_best(flip(x), 3, flip(mask))
    for b, paths in enumerate(plain.n_best(scores, 3, mask=mask)):
        for rank in range(3):
            path = paths[rank] if rank < len(paths) else surekern.Path(np.full(7, -1), -np.inf, 0)
            assert flip(ranked.tags[rank])[b].tolist() == path.tags.tolist()
            assert ranked.scores[rank, b].item() == pytest.approx(path.score)


def test_a_second_backward_pass_gives_the_same_gradients_or_the_usual_error():
    crf, (x, tags, mask) = CRF(5), batch()
    result = 3 * crf(x, tags, mask, "mean")
    first, second = (
        torch.autograd.grad(result, [x, crf.transitions], retain_graph=keep)
        for keep in (True, False)
    )
    close(first, second)
    with pytest.raises(RuntimeError, match="second time"):
        result.backward()


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
@pytest.mark.parametrize("reduction", ["sum", "mean", "token_mean"])
def test_an_empty_batch_has_no_loss(shape, reduction):
    crf, x, tags = CRF(5), torch.zeros(*shape, 5), torch.zeros(shape, dtype=torch.long)
    result = crf(x, tags, reduction=reduction)
    result.backward()
    assert result == 0 == crf.requires_grad_(False)(x, tags, reduction=reduction)
    assert not crf.transitions.grad.any()
    assert crf.decode(x) == [[]] * shape[1]


def test_parameters_are_read_live_and_through_parametrisations():
    (theirs, ours), (x, tags, mask) = pair(), batch()
    for module in theirs, ours:
        module(x, tags, mask)
        module.transitions.data.mul_(20)
        torch.nn.utils.parametrize.register_parametrization(module, "transitions", torch.nn.Tanh())
    close(*(gradients(module, x, module(x, tags, mask)) for module in (theirs, ours)))


def test_decoding_more_tags_than_a_byte_holds():
    x, mask = 9 * torch.eye(300)[[299, 7, 256], None], torch.tensor([[1], [0], [1]])
    assert CRF(300).decode(x, mask) == [[299, 256]]


def test_batched_gradients_with_time_first():
    (theirs, ours), (x, tags, mask) = pair(), batch()
    jacobian = torch.autograd.functional.jacobian
    close(*(jacobian(lambda x, m=m: m(x, tags, mask), x, vectorize=True) for m in (ours, theirs)))


def test_a_parameter_of_another_shape_is_refused():
    crf = CRF(5)
    crf.end_transitions = torch.nn.Parameter(torch.zeros(1))
    with pytest.raises(ValueError, match="start and end"):
        crf(*batch())


def test_constraints_set_in_inference_mode_can_train():
    crf, (x, tags, _) = CRF(5), batch()
    with torch.inference_mode():
        crf.constraints = BIO
    crf(x, 0 * tags).backward()
    assert crf.transitions.grad[0, 2] == 0 != crf.transitions.grad[0, 1]


def test_constraints_survive_building_on_the_meta_device():
    with torch.device("meta"):
        crf = CRF(5, constraints=BIO)
    crf.to_empty(device="cpu").reset_parameters()
    assert crf.decode(torch.tensor([[[0, 1, 9.0, 0, 0]]])) == [[1]]


def test_kernels_follow_pytorchs_thread_count(scratch_registry):
    seen, before = [], torch.get_num_threads()
    surekern.register_kernel("crf", precision="float32", priority=1)(
        lambda *arguments, out: seen.append(surekern.get_num_threads()) or out[0].fill(0)
    )
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            CRF(5)(*batch(), reduction="none")
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(before)
    assert seen == [1, 3]


@pytest.mark.parametrize("reduction", ["sum", "mean", "token_mean"])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_dense_tensors_give_what_strided_ones_do(batch_first, transposed, reduction):
    """The first go straight to the kernels, and a float mask takes the second the long way."""
    torch.manual_seed(0)
    constraints = surekern.tagging_constraints(["O", "B-X", "I-X"], "BIO")
    crf = surekern.nn.CRF(3, batch_first, constraints=constraints)
    x, tags, mask = torch.randn(9, 11, 3), torch.randint(2, (9, 11)), torch.rand(9, 11) < 0.7
    mask[0] = mask[:, 0] = False
    dense = [each.transpose(0, 1) if transposed else each for each in (x, tags, mask)]

    def results(x, tags, mask):
        total = crf(x.requires_grad_(), tags, mask, reduction)
        return total, torch.autograd.grad(total, [x, *crf.parameters()]), crf.decode(x, mask)

    strided = [torch.stack([each, each], -1)[..., 0] for each in dense]
    torch.testing.assert_close(results(*dense), results(*strided[:2], strided[2].float()))
    dense[1][dense[2]] = 3
    with pytest.raises(ValueError, match="tags has 3"):
        results(*dense)
    crf.transitions.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        crf.decode(dense[0], dense[2])


CONVERTED = {
    "int64 mask": lambda x, tags, mask: (x, tags, mask.long()),
    "int32 tags": lambda x, tags, mask: (x, tags.int(), mask),
    "sliced": lambda *given: [torch.cat([each, each], 1)[:, : each.shape[1]] for each in given],
    "transposed": lambda x, *rest: (x.transpose(0, 1).contiguous().transpose(0, 1), *rest),
}


@pytest.mark.parametrize("change", CONVERTED.values(), ids=CONVERTED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("reduction", ["none", "token_mean"])
def test_usual_departures_from_dense_still_go_straight_to_a_kernel(
    monkeypatch, change, dtype, reduction
):
    crf, (x, tags, mask) = CRF(5).to(dtype), batch()
    x = x.detach().to(dtype).requires_grad_()

    def results(*given):
        total = crf(*given, reduction).sum()
        with torch.no_grad():
            others = crf(*given, reduction), crf.marginals(*given[::2])
        return total, gradients(crf, x, total), others, crf.decode_padded(*given[::2])

    with surekern.force_kernel("reference"):
        expected = results(x, tags, mask)
    monkeypatch.delattr("surekern.nn.crf_ops.Problem")
    for _ in range(2):
        close(results(*change(x, tags, mask)), expected)


@pytest.mark.parametrize("bad", [2, -1, 1 << 40])
def test_a_wide_mask_is_checked(bad):
    x, tags, mask = batch()
    mask = mask.long()
    mask[-1, -1] = bad
    with pytest.raises(ValueError, match="only 0 and 1"):
        CRF(5)(x, tags, mask)


@pytest.mark.parametrize("spread", [1, 30, 2000])
def test_the_marginals_gradient_is_the_second_derivative_of_the_likelihood(spread):
    crf, (x, tags, mask) = CRF(5).double(), batch()
    x = (spread * x.detach().double()).requires_grad_()
    crf.transitions.data *= 10 * spread
    g = torch.randn_like(x)
    (slope,) = torch.autograd.grad(-crf(x, tags, mask), x, create_graph=True)
    expected = gradients(crf, x, (slope * g).sum())
    close(gradients(crf, x, (crf.marginals(x, mask) * g).sum()), expected, atol=1e-10, rtol=1e-9)
