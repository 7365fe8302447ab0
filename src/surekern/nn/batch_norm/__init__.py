"""Batch norm on tensors. Each module calls only those after it.

- `modules`: the function and modules that users call
- `routing`: converts what the kernels do not take, and picks a call's route
- `operators`: the route under torch.compile
- `passes`: the two passes, and their autograd
- `cpu` and `gpu`: the calls to the kernels
- `averaging`: the running values for `momentum=None`
- `delegation`: the calls that a switched layer leaves to PyTorch
- `sync`: the collectives
- `checks`: the checks of the arguments
"""
