"""Channel-wise scale and add: out[n, c, ...] = scale[n, c]·x[n, c, ...] + bias[n, c, ...].

    operator        arguments           out
    axpy            scale, x, bias      y, which may be x or bias itself
    axpy_backward   dy, scale, x        d_scale, d_x

All arrays have the kernel's precision. scale and d_scale are (N, C) and C-contiguous. The rest are
(N, C, ...), contiguous in the kernel's layout.
"""
