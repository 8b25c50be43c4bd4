"""Under --min-np, rank 2 calls sys.exit(4) and then rank 1 os._exit(0), while rank 0 needs them."""

import os
import sys
import time

from stage import RANK, note

import horosign as hs


@hs.elastic.run
def work(state):
    if (RANK, hs.size()) == (2, 3):
        sys.exit(4)
    if (RANK, hs.size()) == (1, 2):
        os._exit(0)
    hs.barrier()


hs.init()
work(hs.elastic.TorchState())
time.sleep(2)  # A failing exit any nearer to the end would fail the job.
note("size", hs.size())
