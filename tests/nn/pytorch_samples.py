"""Batch norm on the samples that PyTorch tests its own with, beside PyTorch in float64.

This runs in a process of its own, as importing the samples changes PyTorch's global settings.
"""

import copy
import re

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db

import surekern

TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4}


def converted(value, dtype):
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().to(dtype, copy=True).requires_grad_(value.requires_grad)


def outcome(function, arguments, state=()):
    """Return the output, every gradient, and every tensor that the call may have updated."""
    y = function(*arguments)
    tensors = [each for each in (*arguments, *state) if isinstance(each, torch.Tensor)]
    leaves = [each for each in tensors if each.requires_grad]
    dy = torch.arange(y.numel()).sin().reshape(y.shape).to(y.dtype)
    return (
        y,
        *(torch.autograd.grad(y, leaves, dy, materialize_grads=True) if leaves else ()),
        *tensors,
    )


def agree(ours, theirs, dtype):
    tolerance = TOLERANCES[dtype]
    assert ours[0].dtype == dtype
    torch.testing.assert_close(
        ours, theirs, atol=tolerance, rtol=tolerance, equal_nan=True, check_dtype=False
    )


def check_functions(dtype):
    for op in (each for each in op_db if each.name == "nn.functional.batch_norm"):
        for sample in op.sample_inputs("cpu", dtype, requires_grad=True):
            ours, theirs = (
                outcome(
                    lambda *a, module=module, options=sample.kwargs: module.functional.batch_norm(
                        *a, **options
                    ),
                    [converted(each, precision) for each in (sample.input, *sample.args)],
                )
                for module, precision in ((surekern.nn, dtype), (torch.nn, torch.float64))
            )
            agree(ours, theirs, dtype)
            yield


def check_modules(dtype, training):
    for info in (each for each in module_db if re.fullmatch(r"nn\.BatchNorm\dd", each.name)):
        kind = getattr(surekern.nn, info.module_cls.__name__)
        settings = {"device": "cpu", "dtype": dtype, "requires_grad": True, "training": training}
        for sample in info.module_inputs_func(info, **settings):
            built, (x,) = sample.constructor_input, sample.forward_input.args
            ours = kind(*built.args, **built.kwargs).to(dtype).train(training)
            for tensor in ours.state_dict().values():
                tensor.copy_(0.5 + 2 * torch.rand(tensor.shape))
            theirs = info.module_cls(*built.args, **built.kwargs).double().train(training)
            theirs.load_state_dict(copy.deepcopy(ours.state_dict()))
            for _ in range(2):
                agree(
                    outcome(ours, [x], [*ours.parameters(), *ours.buffers()]),
                    outcome(
                        theirs,
                        [converted(x, torch.float64)],
                        [*theirs.parameters(), *theirs.buffers()],
                    ),
                    dtype,
                )
            yield
        errors = info.module_error_inputs_func
        for error in errors(info, **settings) if errors and training else ():
            built, given = (
                error.module_error_input.constructor_input,
                error.module_error_input.forward_input,
            )
            with pytest.raises(error.error_type, match=error.error_regex):
                kind(*built.args, **built.kwargs).to(dtype)(*given.args)
            yield


torch.manual_seed(0)
for dtype in TOLERANCES:
    runs = check_functions(dtype), check_modules(dtype, True), check_modules(dtype, False)
    print(*(len(list(run)) for run in runs))
