"""The format for plain data keeps ordinary values, and its reader runs no code of the writer's."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import io
import json
import os
import pathlib
import pickle
import random
import types
import uuid

import numpy as np
import pytest
import torch

from horosign._collectives import plain
from horosign._errors import NotPlainError

Point = collections.namedtuple("Point", "x y")


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Config:
    folder: object


class Subclass(torch.Tensor):
    pass


class Marker:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def copied(value):
    return plain.loads(plain.dumps(value))


def test_ordinary_values_keep_their_types_and_contents():
    for value in [
        *(None, True, 0, -(2**64), -0.0, float("nan"), float("inf"), 0.1, 1j, "", "é\udc80"),
        *(b"", b"\0\xff", bytearray(b"ab"), range(1, 9, 2), slice(1, None), int),
        *([], (), {}, {(1, 2): [3], None: {4}}, frozenset("a"), Point(1, [2]), Colour.RED),
        *(collections.OrderedDict(a=1), collections.Counter("aab"), collections.deque([1], 3)),
        *(collections.defaultdict(list, a=[1]), KeyError("lr"), uuid.UUID(int=5)),
        *(argparse.Namespace(out=pathlib.Path("/a/b")), types.SimpleNamespace(a=1)),
        *(datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc), datetime.timedelta(1)),
        *(decimal.Decimal("1.10"), fractions.Fraction(1, 3)),
        *(np.float32(0.1), np.float64(2), np.bool_(True), np.str_("a"), np.datetime64("2020")),
        *(np.float16, np.dtype(">i4"), np.dtype(object), np.zeros(2, [("a", "i2"), ("b", "f8")])),
        *(np.arange(6).reshape(2, 3).T, np.empty((0, 2)), np.array([[1], None], object)),
        *(torch.bfloat16, torch.device("cuda", 1), torch.Size([2]), torch.sparse_coo),
        *(torch.ones(2, requires_grad=True), torch.eye(2).to_sparse(), torch.ones(2).max(0)),
        *(torch.nn.Linear(1, 1).weight, torch.empty(0), torch.__version__),
    ]:
        copy = copied(value)
        assert (type(copy), repr(copy)) == (type(value), repr(value))
    assert copied(10**5000) == 10**5000
    assert copied(random.Random(3)).random() == random.Random(3).random()
    state = torch.nn.BatchNorm1d(1).state_dict()
    assert copied(state)._metadata == state._metadata


def test_what_was_one_object_stays_one():
    tensor, options = torch.zeros(4), argparse.Namespace()
    options.all = [options, tensor, tensor, tensor[2:]]
    copy = copied(options)
    copy.all[3] += 1
    assert copy.all[0] is copy and copy.all[1] is copy.all[2]
    assert copy.all[1].tolist() == [0, 0, 1, 1]


def test_a_class_passes_only_where_it_has_been_allowed():
    config = Config(pathlib.Path("runs"))
    with pytest.raises(NotPlainError, match=r"test_plain\.Config"):
        plain.dumps([config])
    with torch.serialization.safe_globals([Config]):
        data = plain.dumps(config)
        assert plain.loads(data) == config
    with pytest.raises(NotPlainError, match=r"test_plain\.Config, which is not allowed"):
        plain.loads(data)


def test_the_writer_refuses_all_that_the_reader_would(tmp_path):
    marker, tagged, loop, deep = Marker(tmp_path / "marker"), torch.ones(1), ([],), []
    tagged.tag = marker
    loop[0].append(loop)
    for _ in range(5000):
        deep = [deep]
    for value in [
        *(marker, os.mkdir, lambda: 0, Config, collections.defaultdict(lambda: 0), loop, deep),
        *(np.array([marker]), np.zeros(1, [("a", object)]), argparse.Namespace(a=marker)),
        *(tagged, torch.ones(1).as_subclass(Subclass), torch.nn.ReLU()),
    ]:
        with pytest.raises(NotPlainError):
            plain.dumps({"key": value})
    assert not list(tmp_path.iterdir())


def test_the_reader_runs_no_code(tmp_path):
    def message(tree, *blobs):
        head = json.dumps([tree, list(map(len, blobs))]).encode()
        return len(head).to_bytes(8, "little") + head + b"".join(blobs)

    marker, saved, array = Marker(tmp_path / "marker"), io.BytesIO(), io.BytesIO()
    torch.save([marker], saved)
    np.save(array, np.array([marker]))
    assert plain.loads(message(["list", [1]], b"")) == [1]
    for data in [
        *(b"", pickle.dumps(marker), plain.dumps(b"abc")[:-1], plain.dumps(1) + b"."),
        message(["object", "posix:mkdir", False, [marker.path], [], [], None], b""),
        message(["name", "posix:mkdir"], b""),
        message(["member", "pathlib:Path", "mkdir"], b""),
        message(["named_tuple", "pathlib:Path", []], b""),
        message(["tensor", 0], saved.getvalue()),
        message(["array", 0], array.getvalue(), b""),
    ]:
        with pytest.raises(NotPlainError):
            plain.loads(data)
    assert not list(tmp_path.iterdir())
