"""The index of a sharded checkpoint is a pickle, which Pythons write in different ways."""

import enum
import pickle
import shutil

from torch.distributed.checkpoint import FileSystemReader

from horosign._state.checkpoints import metadata
from support import ROOT


def test_it_is_read_if_its_enums_were_pickled_by_name(tmp_path):
    class ByName(pickle.Pickler):
        def reducer_override(self, value):
            is_enum = isinstance(value, enum.Enum)
            return (getattr, (type(value), value.name)) if is_enum else NotImplemented

    (saved,) = (ROOT / "tests/saved/format_3/sharded").glob("*/host-0/.metadata")
    shutil.copy(saved, tmp_path)
    expected, index = metadata.read(tmp_path), FileSystemReader(tmp_path).read_metadata()
    with (tmp_path / ".metadata").open("wb") as file:
        ByName(file).dump(index)
    assert b"getattr" in (tmp_path / ".metadata").read_bytes()
    assert metadata.read(tmp_path) == expected
