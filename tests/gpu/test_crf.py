"""nn.CRF on the Triton kernels, beside the NumPy reference."""

import copy
import math
import pickle

import numpy as np
import pytest

import surekern

torch = pytest.importorskip("torch")
CRF, close = surekern.nn.CRF, torch.testing.assert_close
BIO = surekern.tagging_constraints(["O", "B-a", "I-a", "B-b", "I-b"], "BIO")


def reference(crf, x, tags, mask):
    """Return the gradients, marginals and best paths of a batch-first batch, in float64."""
    start, end, transitions = (p.detach().double().cpu().numpy() for p in crf.parameters())
    model = surekern.LinearChainCRF(transitions, start, end, constraints=crf.constraints)
    x, mask = x.detach().double().cpu().numpy(), None if mask is None else mask.cpu().numpy()
    with surekern.force_kernel("reference"):
        return (
            model.loss_and_grad(x, tags.cpu().numpy(), mask=mask),
            model.marginals(x, mask=mask),
            model.decode(x, mask=mask).tags,
        )


def same(actual, expected, tolerance=2e-6):
    expected = torch.as_tensor(expected).to(actual.dtype)
    close(
        actual.cpu(), expected, atol=tolerance, rtol=max(tolerance, torch.finfo(actual.dtype).eps)
    )


def assert_right(crf, x, tags, mask, reduction="sum", tolerance=2e-6, time_major=False):
    expected, marginals, paths = reference(crf, x, tags, mask)
    if time_major:
        x = x.transpose(0, 1).contiguous().transpose(0, 1)

    def flip(tensor):
        return tensor if crf.batch_first or tensor is None else tensor.transpose(0, 1)

    x = x.detach().requires_grad_()
    steps = tags.numel() if mask is None else mask.sum().item()
    terms = {"mean": len(x), "token_mean": steps}.get(reduction, 1)
    result = crf(flip(x), flip(tags), flip(mask), reduction)
    same(
        result, -(expected.loss if reduction == "none" else expected.loss.sum() / terms), tolerance
    )
    found = torch.autograd.grad(-2 * terms * result.sum(), [x, *crf.parameters()])
    wanted = expected.emissions, expected.start, expected.end, expected.transitions
    for actual, value, size in zip(found, wanted, (1, len(x), len(x), steps), strict=True):
        same(actual, 2 * value, tolerance * size**0.5)
    same(flip(crf.marginals(flip(x), flip(mask))), marginals, tolerance)
    assert flip(crf.decode_padded(flip(x), flip(mask))).tolist() == paths.tolist()
    assert crf.decode(flip(x), flip(mask)) == [path[path >= 0].tolist() for path in paths]


@pytest.mark.parametrize(
    ("batch_first", "time_major", "reduction", "dtype", "mask_type"),
    [
        (True, False, "sum", torch.float32, torch.bool),
        (True, True, "none", torch.bfloat16, torch.int64),
        (False, True, "mean", torch.float16, torch.uint8),
        (False, False, "token_mean", torch.float32, torch.float16),
        (False, True, "token_mean", torch.float64, None),
    ],
)
def test_holes_unknown_tags_and_constraints(
    device, launched, batch_first, time_major, reduction, dtype, mask_type
):
    crf = CRF(5, batch_first, constraints=BIO).to(device)
    x, mask = torch.randn(3, 6, 5).to(dtype), torch.rand(3, 6) < 0.7
    tags = torch.tensor([0, 1, 3, -100])[torch.randint(4, (3, 6))]
    tags[2] = 1
    if mask_type:
        mask[0], mask[1, 0] = False, False
        x[~mask], tags[~mask] = math.nan, 99
    mask = mask_type and mask.to(device, mask_type)
    assert_right(crf, x.to(device), tags.to(device).int(), mask, reduction, time_major=time_major)
    assert {"sum_paths", "decode"} <= set(launched)


@pytest.mark.parametrize(
    ("emissions", "log_z"),
    [([[0, -200], [-200, 0]], -199.306853), ([[0, -120]] + [[-10, 0]] * 20, -120)],
)
def test_states_that_underflow_and_later_win(device, emissions, log_z):
    crf = CRF(2, True).to(device)
    for parameter, value in zip(crf.parameters(), (0, 0, [[0, -400], [-400, 0]]), strict=True):
        parameter.data[:] = torch.tensor(value)
    x = torch.tensor([emissions], dtype=torch.float32, device=device)
    tags = torch.zeros(x.shape[:2], dtype=torch.long, device=device)
    assert (x[0, :, 0].sum() - crf(x, tags)).item() == pytest.approx(log_z, abs=2e-5)
    assert_right(crf, x, tags, None, tolerance=2e-5)


@pytest.mark.parametrize("huge", [1e6, 1e9])
def test_a_huge_score_on_a_dead_end_changes_nothing(device, huge):
    crf, x = CRF(3, True).to(device), torch.randn(1, 4, 3, device=device)
    crf.transitions.data[2, :2] = x[0, 2, 2] = -math.inf
    x[0, 1, 2] = huge
    assert_right(crf, x, torch.zeros(1, 4, dtype=torch.long, device=device), None)


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # from the interpreter
def test_bad_values_raise_as_on_the_cpu(device):
    crf, x = CRF(5, constraints=BIO).to(device), torch.randn(3, 2, 5, device=device)
    tags, mask = (torch.ones(3, 2, dtype=torch.long, device=device) for _ in range(2))
    for reduction in "sum", "none":
        for tag, complaint in (5, "has 5"), (-(2**40), "has -1"), (4, "break a constraint"):
            with pytest.raises(ValueError, match=f"tags {complaint}.* at sequence 1, step 2"):
                crf(
                    x,
                    tags.index_put((tags[0, :1] + 1, tags[0, :1]), tags[0, :1] * tag),
                    None,
                    reduction,
                )
    for method in crf.decode, crf.marginals, lambda x, mask: crf(x, tags, mask):
        with pytest.raises(ValueError, match="only 0 and 1"):
            method(x, 2 * mask)
    x[1, 1, 3] = math.nan
    with pytest.raises(ValueError, match=r"NaN or \+inf at sequence 1, step 1"):
        crf.decode(x)
    assert crf(x, tags, reduction="none").isnan().tolist() == [False, True]
    assert not torch.autograd.grad(crf(x, tags), crf.transitions)[0].isfinite().all()
    crf.transitions.data[0, 0] = math.nan
    with pytest.raises(ValueError, match="transitions, start or end hold NaN"):
        crf.decode(x[:1])


@pytest.mark.parametrize("step", [1, 5])
def test_a_tag_forced_by_a_huge_score(device, step):
    crf, x = CRF(4, True).to(device), torch.randn(3, 6, 4, device=device)
    crf.transitions.data.normal_()
    forced = x.clone()
    x[:, step, 2], forced[:, step, 2] = 100, torch.finfo().max
    assert crf.decode(forced) == crf.decode(x)
    close(crf.marginals(forced), crf.marginals(x))


@pytest.mark.parametrize("name", ["start_transitions", "end_transitions", "transitions"])
def test_a_score_that_every_path_has_changes_no_probability(device, name):
    crf, x = CRF(3, True).to(device), torch.randn(2, 4, 3, device=device)
    getattr(crf, name).data.zero_()
    expected = crf.marginals(x), crf.decode_padded(x)
    getattr(crf, name).data.fill_(torch.finfo().min / 8)
    close((crf.marginals(x), crf.decode_padded(x)), expected)


def test_a_second_backward_pass_and_second_derivatives(device):
    crf, x = CRF(3).to(device), torch.randn(3, 2, 3, device=device, requires_grad=True)
    result = 3 * crf(x, torch.randint(3, (3, 2), device=device), reduction="mean")
    first, second, third = (
        torch.autograd.grad(result, [x, crf.transitions], retain_graph=True, create_graph=graph)
        for graph in (False, False, True)
    )
    close(first, second)
    close(first, third)
    assert torch.autograd.grad(third[0].square().sum(), x)[0].abs().max() > 0


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_an_empty_batch_has_no_loss(device, shape):
    crf, x = CRF(5).to(device), torch.zeros(*shape, 5, device=device)
    assert crf(x, torch.zeros(shape, dtype=torch.long, device=device), reduction="mean") == 0
    assert crf.decode(x) == [[]] * shape[1]


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("shape", [(1, 1), (700, 7), (3, 12000)])
def test_steps_are_listed_across_programs(device, shape, time_major):
    from surekern.ops.crf.gpu.packing import pack

    on, parameters = torch.rand(shape) < 0.7, [torch.randn(n) for n in (50, 50, (50, 50))]
    mask = (on.T.contiguous() if time_major else on).to(device)
    scores, rows, offsets, _ = pack(
        tuple(p.to(device) for p in parameters), None, mask, *shape, time_major, torch.float32
    )
    b, t = on.nonzero().T
    assert scores.tolist() == torch.vstack(parameters).tolist()
    assert offsets.tolist() == [0, *on.sum(1).cumsum(0).tolist()]
    assert (
        rows[: len(b)].tolist() == (t * shape[0] + b if time_major else b * shape[1] + t).tolist()
    )


def test_forcing_the_plain_form_holds_for_the_backward_pass(device, launched):
    crf, x = CRF(3).to(device), torch.randn(3, 2, 3, device=device)
    with surekern.force_kernel("plain"):
        assert surekern.which_kernel("crf", x).name == "plain"
        crf(x, torch.zeros(3, 2, dtype=torch.long, device=device)).backward()
    assert not launched
    assert surekern.which_kernel("crf", x).name == "triton"
    assert surekern.which_kernel("crf", x.new_empty(1, 1, 1025)).name == "plain"


@pytest.mark.parametrize(
    "shape", [(5000, 3, 4), (2, 3000, 7), (3, 9, 60), (3, 20, 257), (2, 4, 1024), (1, 3, 1025)]
)
def test_wide_long_and_many_tags(cuda, shape):
    crf, x = CRF(shape[2], True).cuda(), torch.randn(shape, device=cuda)
    tags, mask = torch.randint(shape[2], shape[:2]), torch.rand(shape[:2]) < 0.9
    assert_right(crf, x, tags.cuda(), mask.cuda())


def test_every_run_has_the_same_bits(cuda):
    crf, x = CRF(70).cuda(), 30 * torch.randn(40, 300, 70, device=cuda, requires_grad=True)
    crf.transitions.data.normal_(0, 30)
    tags = torch.randint(70, (40, 300), device=cuda)
    tags[::7, ::2] = -100
    first, *others = (torch.autograd.grad(crf(x, tags), [x, *crf.parameters()]) for _ in range(20))
    close(others, [first] * 19, rtol=0, atol=0)


def test_tensors_on_another_device_are_refused(cuda):
    crf, x, tags = CRF(3).cuda(), torch.randn(2, 2, 3).cuda(), torch.zeros(2, 2, dtype=torch.long)
    with pytest.raises(ValueError, match="tags must be on cuda:0"):
        crf(x, tags)
    with pytest.raises(ValueError, match="mask must be on cuda:0"):
        crf.decode(x, tags)


def test_a_used_module_copies_and_pickles(cuda):
    crf, x = CRF(5, constraints=BIO).cuda(), torch.randn(4, 2, 5, device=cuda)
    paths = crf.decode(x)
    for twin in copy.deepcopy(crf), pickle.loads(pickle.dumps(crf)):
        assert twin.decode(x) == twin.cpu().decode(x.cpu()) == paths
        assert np.array_equal(twin.constraints.forbidden, BIO.forbidden)
