"""Send SIGINT at random times to processes that use surekern, and print each outcome.

    python interrupts.py PHASE TRIAL_COUNT [SEED]

Each trial is a fork of this process, which has imported NumPy and PyTorch but not surekern.
"""

import os
import random
import signal
import sys
import tempfile
import time
import traceback

import torch

# A DataLoader worker does the same: PyTorch's own thread pool does not survive a fork.
torch.set_num_threads(1)
torch.manual_seed(0)
X, CONVOLUTION = torch.randn(8, 32, 32, 32), torch.nn.Conv2d(32, 32, 1)
OUTCOMES = "correct", "lost", "wrong"


def compute_gradient(norm):
    (gradient,) = torch.autograd.grad(norm(CONVOLUTION(X)), CONVOLUTION.weight, X)
    return gradient


EXPECTED = compute_gradient(torch.nn.BatchNorm2d(32))


def import_surekern():
    import surekern.nn

    return surekern.nn


def run_training_step():
    norm = torch.nn.BatchNorm2d(32)
    import_surekern().accelerate(norm)
    return compute_gradient(norm)


def run_training_loop():
    for _ in range(20):
        run_training_step()


# What runs before the interrupt may come, and what it interrupts.
PHASES = {
    "import": (lambda: None, import_surekern),
    "first_call": (import_surekern, run_training_step),
    "cached_load": (import_surekern, run_training_step),
    "training": (run_training_step, run_training_loop),
}


def run_child(phase, ready_pipe, sent_pipe):
    prepare_phase, run_phase = PHASES[phase]
    prepare_phase()
    try:
        os.write(ready_pipe, b".")
        run_phase()
        os.write(ready_pipe, b".")
        os.read(sent_pipe, 1)
        time.sleep(0.1)
    except KeyboardInterrupt:
        is_correct = torch.allclose(run_training_step(), EXPECTED, rtol=1e-3, atol=1e-2)
        return "correct" if is_correct else "wrong"
    return "lost"


def run_trial(phase, delay_seconds):
    """Return the outcome and the delay. Without a delay, interrupt only once the work is done."""
    (ready_read, ready_write), (sent_read, sent_write) = os.pipe(), os.pipe()
    with tempfile.TemporaryDirectory() as empty_directory:
        if not (child := os.fork()):
            signal.alarm(300)
            if phase == "first_call":
                os.environ["SUREKERN_CACHE_DIR"] = empty_directory
            try:
                os._exit(OUTCOMES.index(run_child(phase, ready_write, sent_read)))
            except BaseException:
                traceback.print_exc()
                os._exit(len(OUTCOMES))
        os.close(ready_write)
        os.read(ready_read, 1)
        start = time.monotonic()
        if delay_seconds is None:
            os.read(ready_read, 1)
        else:
            time.sleep(delay_seconds)
        elapsed_seconds = time.monotonic() - start
        os.kill(child, signal.SIGINT)
        os.write(sent_write, b".")
        exit_status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    for descriptor in ready_read, sent_read, sent_write:
        os.close(descriptor)
    return dict(enumerate(OUTCOMES)).get(exit_status, f"crashed({exit_status})"), elapsed_seconds


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    phase, trial_count, *seed = sys.argv[1:]
    generator = random.Random(*seed or [0])
    run_trial("training", None)
    _, duration_seconds = run_trial(phase, None)
    for _ in range(int(trial_count)):
        print(run_trial(phase, generator.uniform(0, duration_seconds))[0], flush=True)
