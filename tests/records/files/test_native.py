import equinox as eqx
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import qhtjax as qht
from qhtjax.records.atomic import atomic_file

VALUES = np.random.default_rng(0).normal(size=(3, 8, 2))
TAGS = qht.TimeTags(
    times=[[5, 2**55 + 1], [], [90]],
    channels=[[0, 1], [], [0]],
    duration=4e4,
    resolution=1e-12,
    counters=3,
    dead_time=[1e-11, 0, 0],
)
RAGGED = qht.Record(dt=0.5, increments=VALUES, gaps=VALUES[..., 0] > 1, lengths=[8, 2, 5])
RECORDS = [
    qht.Record(dt=1e-9, increments=VALUES.astype("f4") * 1e-4, counts=VALUES > 0, start=3e-9),
    qht.Record(outcomes=[0, 2, 1]),
    RAGGED,
    TAGS,
    TAGS.window(1e-11),
]


@pytest.mark.parametrize("record", RECORDS)
def test_what_is_written_comes_back(tmp_path, record):
    qht.write_record(tmp_path / "a.npz", record)
    assert eqx.tree_equal(qht.read_record(tmp_path / "a.npz"), record)


def test_pieces_keep_gaps_and_lengths(tmp_path):
    qht.write_record(tmp_path / "a.npz", RAGGED)
    pieces = qht.read_pieces(tmp_path / "a.npz", bins=3)
    assert pieces.bins == 8
    for piece, first in zip(pieces, (0, 3, 6), strict=True):
        assert eqx.tree_equal(piece, RAGGED.window(first, first + 3))


def test_numpy_alone_opens_it_and_versions_are_checked(tmp_path):
    qht.write_record(path := tmp_path / "a.npz", RECORDS[0])
    with np.load(path) as file:
        arrays = dict(file)
    assert arrays.keys() == {"qhtjax_version", "dt", "start", "increments", "counts"}
    assert_array_equal(arrays["increments"], RECORDS[0].increments)
    for change, message in [
        ({"qhtjax_version": 2}, "version 2 .* Upgrade"),
        ({"dt": "fast"}, "lacks the numbers 'dt'"),
        ({"counts": [[1]]}, "not all of the shape"),
    ]:
        np.savez(path, **arrays | change)
        with pytest.raises(ValueError, match=message):
            qht.read_record(path)


@pytest.mark.parametrize("options", [{"dt": 2e-9}, {"values": "samples"}, {"columns": [0]}])
def test_options_cannot_contradict_it(tmp_path, options):
    qht.write_record(path := tmp_path / "a.npz", RECORDS[0])
    with pytest.raises(ValueError, match=f"`{next(iter(options))}`"):
        qht.read_record(path, **options)


def test_a_changed_byte_is_noticed(tmp_path):
    qht.write_record(path := tmp_path / "a.npz", qht.Record(dt=1, increments=np.zeros(10_000)))
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    for read in (qht.read_record, lambda path: list(qht.read_pieces(path, bins=3000))):
        with pytest.raises(ValueError, match="CRC"):
            read(path)


def test_a_file_is_replaced_only_on_request_and_only_whole(tmp_path):
    (path := tmp_path / "a.npz").write_text("precious")
    with pytest.raises(ValueError, match="exists already"):
        qht.write_record(path, RECORDS[1])
    with pytest.raises(KeyboardInterrupt), atomic_file(path, overwrite=True) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [x.read_text() for x in tmp_path.iterdir()] == ["precious"]
    qht.write_record(path, RECORDS[1], overwrite=True)
    assert qht.read_record(path).bins == 3
