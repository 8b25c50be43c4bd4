"""The example, which then tells its weights' digest and whether MPI was ever loaded."""

import hashlib
import sys
from pathlib import Path

import horosign as hs

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
import common
import language_model


def finish(args, model, result, finish=common.finish):
    finish(args, model, result)
    weights = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
    has_mpi = "libmpi" in Path("/proc/self/maps").read_text()
    common.say(f"ended: {hs.size()} {hashlib.sha256(weights).hexdigest()} {has_mpi}")


common.finish = finish
language_model.main()
