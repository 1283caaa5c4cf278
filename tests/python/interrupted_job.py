"""Run by two processes: one waits for the other, which never comes, until it gets SIGINT. The job has then failed."""

import os
import signal
import threading
import time

import ferry
from ferry import comm

signal.signal(signal.SIGINT, signal.default_int_handler)  # a launcher may have had it ignored
world = comm.world()
comm.set_timeout(120)
if world.rank() == 1:
    time.sleep(120)  # until the launcher ends the job

# The thread also shows that the wait does not hold the GIL.
threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
start = time.monotonic()
try:
    comm.barrier(world)
except KeyboardInterrupt:
    assert time.monotonic() - start < comm.timeout() / 2
    assert ferry.ones(2).sum().item() == 2
    print("Ctrl-C has ended the wait", flush=True)
