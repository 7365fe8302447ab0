"""The argument checks that visit every step. NumPy would take longer over them than the CRF."""

import numpy as np

from surekern.cpu.compiler import helper, kernel
from surekern.cpu.memory import load, store
from surekern.cpu.types import In, Out
from surekern.cpu.vector import first_true, lane_numbers, lanes_of, splat, where


@helper
def fill_steps(
    mask: In[np.uint8], steps: int, time_major: bool, rows: Out[np.int64], offsets: Out[np.int64]
) -> int:
    """Fill `rows` and `offsets` for a padded batch and count its steps. An empty mask is all on."""
    sequences, lanes = len(offsets) - 1, lanes_of(rows)
    stride = sequences if time_major else 1
    count = offsets[0] = 0
    for b in range(sequences):
        row = b if time_major else b * steps
        if len(mask):
            for _ in range(steps):
                rows[count] = row
                count += mask[row] != 0
                row += stride
        else:
            several = lane_numbers(rows) * stride + row
            for t in range(0, steps, lanes):
                store(rows, count + t, several, steps - t)
                several += lanes * stride
            count += steps
        offsets[b + 1] = count
    return count


@helper
def find_bad_label(tags: In[np.int64], rows: In[np.int64], num_tags: int, spared: int) -> int:
    """Return the place in `rows` of the first label that is neither a tag nor `spared`, or -1."""
    lanes, signs = lanes_of(tags), splat(tags, 0)
    for n in range(0, len(tags), lanes):
        labels = load(tags, n, len(tags) - n)
        signs |= where(labels == spared, 0, labels | (num_tags - 1 - labels))
    # Masked steps may hold anything, so a bad label needs a closer look.
    for n in range(len(rows) if first_true(signs < 0) < lanes else 0):
        tag = tags[rows[n]]
        if (tag < 0 or tag >= num_tags) and tag != spared:
            return n
    return -1


list_steps, first_bad_label = kernel(fill_steps), kernel(find_bad_label)
