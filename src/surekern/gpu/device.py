"""Whether Triton kernels can run here. Importing this loads no GPU library."""

from functools import cache
from importlib.util import find_spec

from surekern.core.loading import guard_loading, imported

_OLDEST_ARCHITECTURE = (8, 0)
# launch.py calls Triton's private launcher, whose arguments change between versions.
_TRITON_VERSIONS = "3.6", "3.7", "3.8", "3.9"


def kernel_device() -> str:
    """Return the device of the tensors that kernels take. Triton's interpreter takes the CPU's."""
    return "cpu" if imported("triton").knobs.runtime.interpret else "cuda"


@cache
def why_unavailable() -> str | None:
    for module, name in ("torch", "PyTorch"), ("triton", "Triton"):
        if not find_spec(module):
            return f"{name} is not installed"
    try:
        torch, triton = imported("torch"), imported("triton")
    except Exception as error:
        return f"Triton cannot be imported: {error!r}"
    if ".".join(triton.__version__.split(".")[:2]) not in _TRITON_VERSIONS:
        oldest_version, *_, newest_version = _TRITON_VERSIONS
        return f"Triton must be {oldest_version} to {newest_version}, got {triton.__version__}"
    if kernel_device() == "cpu":
        return None
    if torch.version.cuda is None or not torch.cuda.is_available():
        return "PyTorch sees no NVIDIA GPU"
    oldest = min(map(torch.cuda.get_device_capability, range(torch.cuda.device_count())))
    if oldest < _OLDEST_ARCHITECTURE:
        return "Triton needs compute capability 8.0 or later"
    try:
        # This builds Triton's driver module, which needs a C compiler and Python's headers.
        with guard_loading():
            triton.runtime.driver.active.get_current_target()
    except Exception as error:
        return f"Triton cannot start: {error}"
    return None
