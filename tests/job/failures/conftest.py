import pytest

_ended = {}


@pytest.fixture
def job(request, tmp_path_factory):
    """The end of the job that `faults.on` names. It runs once for all the tests that read it."""
    if request.param not in _ended:
        _ended[request.param] = request.param.run(tmp_path_factory.mktemp("job"))
    return _ended[request.param]
