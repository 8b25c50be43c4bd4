"""Makes each test that is marked `ranks` an item of a plain `pytest`, once for each kind of job.

`outside` is the plugin of that pytest. It starts a `job` of one of the `kinds`, whose ranks are
pytests with a plugin from `inside`, and has them run one test at a time.
"""

import os
from pathlib import Path

from support.rank_jobs.inside import SIZE, Attended, Unattended
from support.rank_jobs.job import FOLDER_VARIABLE
from support.rank_jobs.outside import Outside

IN_JOB = SIZE is not None


def plugin():
    """What this pytest needs for the marked tests to run on ranks."""
    if not IN_JOB:
        return Outside()
    folder = os.environ.get(FOLDER_VARIABLE)
    return Attended(Path(folder)) if folder else Unattended()
