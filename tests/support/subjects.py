"""Each of our operations as a module of one input, with a float64 oracle in ordinary PyTorch."""

import io
from itertools import product

import pytest
import torch

import surekern

RULES = surekern.tagging_constraints(["O", "B", "I"], "BIO")
SHAPE = 3, 4, 3


class Axpy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.randn(SHAPE[:2]))
        self.bias = torch.nn.Parameter(torch.randn(SHAPE))

    def forward(self, x):
        return surekern.nn.functional.axpy(self.scale, x, self.bias)

    def oracle(self, x):
        return self.scale[..., None] * x + self.bias


class BatchNorm(torch.nn.Module):
    """On the batch's statistics, untracked: torch.func forbids tracking, as in PyTorch."""

    def __init__(self, track=False):
        super().__init__()
        self.norm = surekern.nn.BatchNorm1d(SHAPE[1], track_running_stats=track)
        torch.nn.init.normal_(self.norm.weight)
        torch.nn.init.normal_(self.norm.bias)

    def forward(self, x):
        return self.norm(x)

    def affine(self, x, mean, var):
        h = (x - mean[:, None]) / (var[:, None] + 1e-5).sqrt()
        return h * self.norm.weight[:, None] + self.norm.bias[:, None]

    def oracle(self, x):
        return self.affine(x, x.mean((0, 2)), x.var((0, 2), correction=0))


class FusedBatchNorm(BatchNorm):
    """With a mask, a residual and a ReLU."""

    def __init__(self):
        super().__init__()
        self.residual = torch.nn.Parameter(torch.randn(SHAPE))
        self.register_buffer("mask", torch.tensor([[1, 1, 0], [0, 0, 0], [1, 1, 1]]).bool())

    def forward(self, x):
        return self.norm(x, self.mask, residual=self.residual, activation="relu")

    def oracle(self, x):
        values = torch.cat([x[0, :, :2], x[2]], 1)
        y = self.affine(x, values.mean(1), values.var(1, correction=0))
        return (y + self.residual).relu() * self.mask[:, None]


class FrozenBatchNorm(BatchNorm):
    """On its running statistics."""

    def __init__(self):
        super().__init__(track=True)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)
        self.eval()

    def oracle(self, x):
        return self.affine(x, self.norm.running_mean, self.norm.running_var)


class Linear(torch.nn.Module):
    """On our kernels, though the product is tiny."""

    def __init__(self):
        super().__init__()
        self.linear = surekern.nn.Linear(SHAPE[-1], 2)
        self.linear.least_work = 0

    def forward(self, x):
        return self.linear(x)

    def oracle(self, x):
        return x @ self.linear.weight.T + self.linear.bias


class Likelihood(torch.nn.Module):
    """With a masked first step, a hole, an empty row, an unknown tag and constraints."""

    reduction = "none"

    def __init__(self):
        super().__init__()
        self.crf = surekern.nn.CRF(3, batch_first=True, constraints=RULES)
        self.register_buffer("tags", torch.tensor([[7, 1, 7, 2], [0, -100, 2, 0], [7, 7, 7, 7]]))
        self.register_buffer("mask", self.tags != 7)

    def forward(self, x):
        return self.crf(x, self.tags, self.mask, self.reduction)

    def log_sum(self, x, b, agreeing):
        crf, steps, scores = (
            self.crf,
            self.mask[b].nonzero()[:, 0].tolist(),
            [x.new_zeros(())][: b == 2],
        )
        for path in product(range(3), repeat=len(steps)) if steps else []:
            fits = all(self.tags[b, t] in (tag, -100) for t, tag in zip(steps, path, strict=True))
            if (
                RULES.start[path[0]]
                and RULES.transitions[path[:-1], path[1:]].all()
                and (fits or not agreeing)
            ):
                ends = crf.start_transitions[path[0]] + crf.end_transitions[path[-1]]
                scores.append(
                    ends + x[b, steps, path].sum() + crf.transitions[path[:-1], path[1:]].sum()
                )
        return torch.stack(scores).logsumexp(0)

    def oracle(self, x):
        each = torch.stack([self.log_sum(x, b, True) - self.log_sum(x, b, False) for b in range(3)])
        return each if self.reduction == "none" else each.sum() / 6


class MeanLikelihood(Likelihood):
    reduction = "token_mean"


class Marginals(Likelihood):
    def forward(self, x):
        return self.crf.marginals(x, self.mask)

    def oracle(self, x):
        return torch.func.grad(lambda x: sum(self.log_sum(x, b, False) for b in range(3)))(x)


class Decoder(Likelihood):
    def forward(self, x):
        return self.crf.decode_padded(x, self.mask), *self.crf.n_best(x, 6, self.mask)


class Subclass(torch.Tensor):
    pass


def run_as_onnx(module, example, x, dynamo):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    file = io.BytesIO()
    if dynamo:
        file.write(
            torch.onnx.export(
                module.eval(), (example,), verbose=False
            ).model_proto.SerializeToString()
        )
    else:
        torch.onnx.export(module, (example,), file, dynamo=False)
    session = runtime.InferenceSession(file.getvalue(), providers=["CPUExecutionProvider"])
    return [
        torch.tensor(y)
        for y in session.run(None, {session.get_inputs()[0].name: x.detach().numpy()})
    ]


class Outputs(torch.utils.data.Dataset):
    def __init__(self, module, x):
        self.module, self.x = module, x

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.module(self.x).detach()


def train_in_parallel(rank, module, inputs, folder):
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/meeting", rank=rank, world_size=2
    )
    parallel = torch.nn.parallel.DistributedDataParallel(module)
    for _ in range(2):
        parallel.zero_grad()
        parallel(inputs[rank]).square().sum().backward()
    torch.save([p.grad for p in module.parameters()], f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()
