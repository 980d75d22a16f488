"""A training script for tests of SIGTERM. It prints the number of each step that it has finished.

Its arguments are the store, and the way in which it meets the signal.
"""

import asyncio
import os
import signal
import sys
import time

import torch

from numscope import capture
from tests.capture.loops import mlp, mlp_loss

store, manner = sys.argv[1:]
stop = False


def finish_the_step(*_):
    global stop
    stop = True


def die_by_the_signal(*_):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTERM)


def raise_an_error(*_):
    raise RuntimeError("preempted")


def chain(*arguments):
    if callable(earlier):
        earlier(*arguments)
    sys.exit(6)


def say(text):
    os.write(1, f"{text}\n".encode())


HANDLERS = {
    "exit": lambda *_: sys.exit(3),
    "hard_exit": lambda *_: os._exit(4),
    "flag": finish_the_step,
    "die": die_by_the_signal,
    "error": raise_an_error,
    "blocked_with_handler": lambda *_: sys.exit(3),
}
if manner in HANDLERS:
    signal.signal(signal.SIGTERM, HANDLERS[manner])
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")

model = mlp()
optimizers = [torch.optim.AdamW(layer.parameters()) for layer in model[::2]]
cap = capture.attach(model, store, "job", every=3, watch=True, recipes=["fp8"])
if manner == "late":
    earlier = signal.signal(signal.SIGTERM, chain)


def train(step):
    (loss := mlp_loss(model, step)).backward()
    for optimizer in optimizers:
        optimizer.step()
    model.zero_grad()
    cap.log(loss=loss)
    say(step)


async def train_in_a_loop():
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, finish_the_step)
    for step in range(10**5):
        train(step)
        await asyncio.sleep(0.001)
        if stop:
            return


if manner == "asyncio":
    asyncio.run(train_in_a_loop())
    sys.exit(7)
for step in range(10**5):
    train(step)
    if stop:
        os._exit(5)
    if manner.startswith("blocked") and step == 69:
        say("blocked")
        if torch.distributed.get_rank():
            time.sleep(120)
        torch.distributed.all_reduce(torch.ones(1))
