"""Stand-ins for a runtime that goes wrong, for a child process to call."""

import os
import time

from onnxopt.runtime.isolation import notify


def crash(*_):
    os.write(2, b"last words\n")
    os._exit(70)


def hang(*_):
    time.sleep(600)


def chatter(steps):
    for step in range(steps):
        print("noise on standard output", flush=True)
        notify(f"step {step}")
    return steps
