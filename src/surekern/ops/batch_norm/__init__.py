"""Batch normalisation: one statistic a channel, over all other axes.

    operator              arguments                                     out
    batch_norm            x, weight, bias, running_mean,                y, saved
                          running_spread, batches, mask, residual,
                          momentum, blend, eps, inverse, relu, moments
    batch_norm_backward   dy, x, weight, saved, mask, y, add_to,        dx, d_weight, d_bias,
                          training, totals                              d_residual

    x, residual, y, dy,   (N, C, ...) of rank 2 to 5, perhaps empty, in the kernel's precision and
      add_to, dx,         contiguous in its layout. Where both layouts hold, as for (N, C), it is
      d_residual          channels_first. y may be x or residual itself, and dx may be add_to.
    weight, bias,         (C,), contiguous, in the computing type: float32 for the half types
      running_*, d_*      NumPy callers' running arrays may also both be float64.
    batches               one int64
    mask                  (N, ...) bool, C-contiguous
    saved                 (ROWS, C) float64, C-contiguous
    momentum, blend, eps  Python floats; inverse, relu and training are bools

Absent arrays are None: weight (1), bias (0), both running arrays together (blend is then 0),
batches, mask, residual, add_to, d_residual, the backward pass's y (no ReLU), and in inference
saved. Where the mask is off, x, residual, dy and y may hold anything; y, dx - add_to and d_residual
get 0. A term with weight 0 is never computed, so a NaN in it does not spread.

Forward. running_spread is a variance, or an inverse standard deviation if `inverse`; r is that
inverse standard deviation either way. Momentum 0 with blend 1 is inference, which takes no
statistics: M = mu = running_mean, S = r, and saved's other rows are 0. Otherwise, over the m
unmasked values:

    mu = mean(x)    v = mean((x - mu)²)    s = (v + eps)^-½
    running_mean   <- momentum·mu + (1 - momentum)·running_mean               in place
    running_spread <- momentum·(s if inverse else v·m/(m - 1)) + (1 - momentum)·running_spread
    M = blend·running_mean + (1 - blend)·mu    S = blend·r + (1 - blend)·s    before rounding
    y = weight·(x - M)·S + bias + residual     then, if relu, 0 where y < 0 (NaN stays)

    c = 1 - blend + momentum·blend
    q = c·s³/m if inverse else (1 - blend)·s³/m + momentum·blend·r³/(m - 1)
    saved = M, S, mu, v, m, c/m, q/S           the last is 0 where S is

- With m < 2, momentum counts as 0. Otherwise `batches` goes up by 1. With m = 0, saved is all 0.
- A channel whose mu or v·m/(m - 1) is not finite in the computing type keeps its running values.
  Its rows of saved are NaN, but for m, and so its y is NaN. A kernel may treat so a channel whose
  squares overflow as they are added: in float32, from deviations of about 1e18.

Backward, with saved's rows by name. If not `training`, dx = add_to + weight·S·g.

    g = d_residual = dy, but 0 where y <= 0    d_bias = sum g    d_weight = sum g·(x - M)·S
    dx = add_to + weight·(S·(g - SHARE·d_bias) - SLOPE·d_weight·(x - mu))

A batch that is spread over processes takes two calls a pass. A device's kernel may leave these to
`plain`. The first has no y, or no dx, and finds the local statistics or sums. The second is given
those of the whole batch, to use in place of its own: `moments` is (3, C) float64, like
saved[MOMENTS], with `batches` following the first channel's m; `totals` is (2, C) float64,
d_weight then d_bias, and those two outputs are then None.
"""

MEAN, INV_STD, BATCH_MEAN, BATCH_VAR, COUNT, SHARE, SLOPE = range(7)
ROWS = 7
MOMENTS = slice(BATCH_MEAN, COUNT + 1)
