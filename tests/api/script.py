"""`script.py MODEL LIMIT` counts to the limit on two ranks, and never closes its session."""

import os
import sys
import threading

import meshc

os.environ.pop("LD_PRELOAD", None)  # A sanitizer's runtime is for this process alone.

# A thread that has ended since must not take the ranks with it.
sessions = []
starter = threading.Thread(
    target=lambda: sessions.append(meshc.InferenceSession(sys.argv[1], ranks=2))
)
starter.start()
starter.join()

child = os.fork()
if child == 0:
    try:
        sessions[0].run(None, {"limit": 1})
    except meshc.RanksLostError as error:
        sys.exit("forked" not in str(error))  # Its exit handlers must leave the ranks alone.
    sys.exit(1)
assert os.waitpid(child, 0)[1] == 0

limit = int(sys.argv[2])
threading.Timer(0.1, print, ["running"], {"flush": True}).start()
assert sessions[0].run(None, {"limit": limit}) == [limit]
