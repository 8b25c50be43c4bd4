"""These jobs spend much of their time waiting for a deadline, so a few run at once.

A test gets its finished job from the fixture `job`, through `faults.on(Job(...))`.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

JOBS_AT_ONCE = 3


@pytest.fixture(scope="module")
def _started(request, tmp_path_factory):
    items = (item for item in request.session.items if item.path == request.path)
    wanted = dict.fromkeys(item.callspec.params["job"] for item in items)
    with ThreadPoolExecutor(JOBS_AT_ONCE) as pool:
        yield {job: pool.submit(job.run, tmp_path_factory.mktemp("job")) for job in wanted}
        pool.shutdown(cancel_futures=True)


@pytest.fixture
def job(request, _started):
    return _started[request.param].result()
