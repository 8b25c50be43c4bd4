"""Imports torch as Python starts, in half the usual time. See `jobs.with_torch`.

The other half is the garbage collector's, which walks torch's objects again and again, and at exit.
All that is made later, horosign included, is collected as usual.
"""

import gc

gc.disable()
try:
    import torch  # noqa: F401
finally:
    gc.freeze()
    gc.enable()
