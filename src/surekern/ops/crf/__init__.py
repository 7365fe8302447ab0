"""The linear-chain CRF.

Every kernel starts with the same four arguments, C-contiguous and checked:

    emissions   (R, K) scores, in the kernel's precision
    scores      (K + 2, K) start, end, then transitions[from, to], with forbidden moves at -inf
    rows        int64: the row of each step that exists, sequence after sequence
    offsets     (B + 1,) int64: sequence b has the steps rows[offsets[b]:offsets[b + 1]]

    operator                 further arguments        out
    crf                      tags (R,)                loss (B,)
    crf_backward             tags (R,), weight (B,)   loss (B,) unweighted, d_emissions, d_scores
    crf_partition                                     log_z (B,) float64
    crf_marginals                                     log_z (B,) float64, marginals (R, K)
    crf_marginals_backward   d_marginals (R, K)       d_emissions, d_scores
    crf_decode                                        tags (R,), score (B,) float64
    crf_n_best                                        tags (n, R), score (n, B) float64

Tags are int64, and other floats have the computing type. Rows that are not listed get 0, or the
tag -1. Missing n-best paths have tags -1 and score -inf. A sequence without a legal path, or with
NaN or +inf among its emissions, gets a loss, log_z or best score that is not finite.

A GPU's kernels get tensors, whose values the host has not read. `rows` may then be longer than
offsets[-1], and a label out of range must give a loss that is not finite.
"""

UNKNOWN = -100
"""The label of a step whose tag is summed over."""

SURE = 0.75
"""A tag is *sure* above this marginal, whose gradient is then best found from its step's others."""

START, END, TRANSITIONS = 0, 1, 2
"""Where each parameter begins among the rows of `scores`."""
