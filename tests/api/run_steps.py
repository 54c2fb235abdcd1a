"""Takes the steps of a pickle on one session, and replaces the pickle with what they gave.

A step is a feed, which gives the outputs by name or an error's message, or None to reset the state.
"""

import os
import pickle
import sys
from pathlib import Path

import meshc

os.environ.pop("LD_PRELOAD", None)  # The ranks have a sanitizer's runtime of their own.
path = Path(sys.argv[1])
model, options, steps = pickle.loads(path.read_bytes())
results = []
with meshc.InferenceSession(model, **options) as session:
    names = [output.name for output in session.get_outputs()]
    for feed in steps:
        try:
            if feed is None:
                results.append(session.reset_state())
            else:
                results.append(dict(zip(names, session.run(None, feed), strict=True)))
        except meshc.Error as error:
            results.append(str(error))
path.write_bytes(pickle.dumps(results))
