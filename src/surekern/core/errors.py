"""Errors and warnings of surekern's own. Bad arguments raise TypeError or ValueError."""


class NoKernelError(LookupError):
    """No kernel, or no forced kernel, accepts a call."""


class ReferenceFallbackWarning(UserWarning):
    """Every fast kernel declined a call, so the slow reference ran."""


class PluginWarning(UserWarning):
    """Another package's kernels could not be loaded."""
