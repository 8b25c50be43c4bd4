"""`horosign.run`."""

import os

import pytest

from horosign.runner import run


def test_a_closures_results_come_back_in_rank_order(capfd):
    offset = 10

    def function(scale, *, text):
        from mpi4py import MPI

        print(text)
        return offset + scale * MPI.COMM_WORLD.rank

    assert run(function, (2,), {"text": "hello"}, np=3, use_gloo=True) == [10, 12, 14]
    out, err = capfd.readouterr()
    assert sorted(out.splitlines()) == [f"[{rank}] hello" for rank in range(3)]
    assert err.count("ignoring --gloo") == 1


def test_a_failure_raises_with_the_rank_and_its_error():
    def function():
        from mpi4py import MPI

        if MPI.COMM_WORLD.rank == 1:
            raise KeyError("lr")
        MPI.COMM_WORLD.Barrier()

    with pytest.raises(RuntimeError, match=r"rank 1 on \S+ failed: KeyError: 'lr'"):
        run(function, num_proc=2)


def test_only_survivors_give_results():
    def function():
        from mpi4py import MPI

        if MPI.COMM_WORLD.rank == 1:
            os.kill(os.getpid(), 9)
        return MPI.COMM_WORLD.rank

    assert run(function, num_proc=2, min_num_proc=1) == [0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"num_proc": 0}, "whole number"),
        ({"np": 0}, "whole number"),
        ({"num_proc": 2, "np": 3}, "old name"),
        ({"num_proc": 2, "hosts": "localhost:1"}, "add up to 1"),
        ({"host_discovery_script": "a.sh"}, "not supported"),
        ({"executable": "/no/such/python"}, "no such executable"),
    ],
)
def test_a_refusal_is_a_value_error(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        run(print, **arguments)
