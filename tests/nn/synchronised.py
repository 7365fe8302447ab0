"""Run by torchrun on two processes. Each holds its results to one process's on the whole batch."""

import copy

import pytest
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

import surekern

close = torch.testing.assert_close
distributed.init_process_group("gloo")
RANK = distributed.get_rank()
# The layers have a group to themselves, so that its collectives can be counted.
GROUP = distributed.new_group()
SPLITS = [(4, 4), (7, 1), (0, 8)]


class Tagger(torch.nn.Module):
    """With PyTorch's own batch norm it is the oracle, and has to gather the unmasked steps."""

    def __init__(self):
        super().__init__()
        self.embed, self.score = torch.nn.Linear(5, 6), torch.nn.Linear(6, 3)
        self.norm = torch.nn.BatchNorm1d(6, momentum=None)
        self.crf = surekern.nn.CRF(3, batch_first=True)

    def forward(self, x, tags, mask):
        h = self.embed(x)
        if isinstance(self.norm, surekern.nn.SyncBatchNorm):
            h = self.norm(h.transpose(1, 2), mask, activation="relu").transpose(1, 2)
        else:
            h = torch.zeros_like(h).index_put((mask,), self.norm(h[mask]).relu())
        return -self.crf(self.score(h), tags, mask)


def mine(tensor, split):
    return tensor.split(split)[RANK]


def collectives():
    return GROUP._get_sequence_number_for_group()


def check_training(split):
    alone = Tagger().double()
    model = surekern.nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone), GROUP)
    parallel = DistributedDataParallel(model)
    for _ in range(3):
        x, tags = torch.randn(8, 7, 5, dtype=torch.float64) + 100, torch.randint(3, (8, 7))
        batch = x, tags, torch.arange(7) < torch.randint(1, 8, (8, 1))
        before = collectives()
        loss = parallel(*(mine(each, split) for each in batch))
        assert collectives() == before + 1
        # DistributedDataParallel takes the mean over the processes.
        (2 * loss).backward()
        assert collectives() == before + 2
        alone(*batch).backward()
        close(*([p.grad for p in each.parameters()] for each in (model, alone)))
        close(model.state_dict(), alone.state_dict())
    before = collectives()
    close(model.eval()(*batch), alone.eval()(*batch))
    assert collectives() == before


def penalised(layer, x, dy):
    (gradient,) = torch.autograd.grad(layer(x), x, dy, create_graph=True)
    return gradient


def check_routes(split):
    whole, dy = torch.randn(2, 8, 3, 4, 2, dtype=torch.float64)
    for ours, theirs in (
        (lambda f, x, _: f(x), None),
        (
            lambda f, x, _: torch.compile(f, fullgraph=True, backend="aot_eager")(x),
            lambda f, x, _: f(x),
        ),
        (
            lambda f, x, _: f(x.as_subclass(Subclass)).as_subclass(torch.Tensor),
            lambda f, x, _: f(x),
        ),
        (penalised, None),
    ):
        layers = surekern.nn.SyncBatchNorm(3).double(), torch.nn.BatchNorm2d(3).double()
        x, all_x = mine(whole, split).clone().requires_grad_(), whole.clone().requires_grad_()
        y, all_y = ours(layers[0], x, mine(dy, split)), (theirs or ours)(layers[1], all_x, dy)
        y.pow(3).sum().backward()
        all_y.pow(3).sum().backward()
        distributed.all_reduce(layers[0].weight.grad)
        close((y, x.grad), (mine(all_y, split), mine(all_x.grad, split)))
        close(*((layer.weight.grad, layer.state_dict()) for layer in layers))


class Subclass(torch.Tensor):
    pass


def check_hard_batches():
    layer = surekern.nn.SyncBatchNorm(3)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        layer(torch.ones(RANK, 3))
    with pytest.raises(RuntimeError, match="cannot be traced"):
        torch.jit.trace(layer, torch.ones(2, 3))
    assert layer(torch.ones(0, 3)).shape == (0, 3)
    assert layer.num_batches_tracked == 0
    # One value each: far from 0, constant, and overflowed on one process.
    y = layer(torch.tensor([[1e7 + 2 * RANK, 1e10 / 3, [1, torch.inf][RANK]]]))
    close(y[0], torch.tensor([(2 * RANK - 1) * 0.999995, 0, torch.nan]), equal_nan=True)
    close(layer.running_var, torch.tensor([1.1, 0.9, 1]))


torch.manual_seed(0)
for split in SPLITS:
    check_training(split)
    check_routes(split)
check_hard_batches()
distributed.destroy_process_group()
print(f"process {RANK} agrees")
