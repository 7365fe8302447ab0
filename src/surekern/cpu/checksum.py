"""A checksum of an array's memory, at the speed of reading it, and the same on every CPU."""

import numpy as np

from surekern.core.numbers import FLOAT32, Array
from surekern.cpu.compiler import helper, kernel
from surekern.cpu.launch import even_task, launch
from surekern.cpu.memory import load, store
from surekern.cpu.team import Team, team_for
from surekern.cpu.types import In, Out, Vector
from surekern.cpu.vector import lanes_of

# Word i of a task goes to hash i % _HASH_COUNT. That many hide the multiplication's latency.
_HASH_COUNT, _TASK_WORDS = 128, 1 << 15
_ODD_MULTIPLIER = 0x2C1B3C6D
_NS_PER_WORD = 0.1
# A copy this small is made faster than a kernel is called.
_MAX_COPIED_BYTES = 1 << 14


def compute_checksum(array: Array) -> bytes:
    """Return a checksum of a C-contiguous vector.

    A change to one word always changes it, and other changes do with probability 1 - 2^-32.
    """
    if array.nbytes <= _MAX_COPIED_BYTES:
        return array.tobytes()
    data = array.view(np.uint8)
    word_count = len(data) // 4
    hashes = np.zeros(-(-word_count // _TASK_WORDS) * _HASH_COUNT, np.int32)
    words = data[: 4 * word_count].view(np.int32)
    hash_words[FLOAT32](team_for(word_count * _NS_PER_WORD), words, hashes)
    return hashes.tobytes() + data[4 * word_count :].tobytes()


@kernel
def hash_words(team: Team, words: In[np.int32], hashes: Out[np.int32]) -> None:
    launch(team, _hash_task, len(hashes) // _HASH_COUNT, words, hashes)


@helper
def _mix_word(state: Vector, word: Vector) -> Vector:
    """For either argument fixed, a bijection of the other."""
    product = (state ^ word) * _ODD_MULTIPLIER
    return product ^ ((product >> 15) & 0x1FFFF)


@even_task
def _hash_task(task: int, worker: int, words: In[np.int32], hashes: Out[np.int32]) -> None:
    states, lane_count = hashes[task * _HASH_COUNT :], lanes_of(words)
    start, end = task * _TASK_WORDS, min((task + 1) * _TASK_WORDS, len(words))
    tail_start = end - end % _HASH_COUNT
    for row in range(start, tail_start, _HASH_COUNT):
        for i in range(0, _HASH_COUNT, lane_count):
            store(states, i, _mix_word(load(states, i), load(words, row + i)))
    for i in range(0, end - tail_start, lane_count):
        count = end - tail_start - i
        store(states, i, _mix_word(load(states, i), load(words, tail_start + i, count)), count)
