import numpy as np
import pytest
from numpy.testing import assert_allclose

import qhtjax as qht

KINDS = ["counts", "current"]


def read(tmp_path, content, **options):
    path = tmp_path / "record.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return qht.read_record(path, **{"dt": 0.5, "kinds": KINDS, "values": "increments"} | options)


@pytest.mark.parametrize(
    "content",
    [
        "1,0.5\n0,-0.25\n",
        "\ufeff1,0.5\r\n0,-0.25",
        "Run 7\nrate,1000\n\nclicks,current\n1,0.5,\n\n,\n0,−0.25,\n",
        "# made by hand\nchannel 1;channel 2\n1; 5e-1\n0; -.25\n",
        '"clicks","current"\n"1","0.5"\n"0","-0.25"\n',
        "  1.0   0.5\n  0.0  -0.25\n",
        "1\t0.5\n0\t-0.25\n",
    ],
)
def test_ordinary_forms_give_one_record(tmp_path, content):
    record = read(tmp_path, content)
    assert (record.counts.tolist(), record.increments.tolist()) == ([[1], [0]], [[0.5], [-0.25]])


@pytest.mark.parametrize(
    "content, message",
    [
        ("", "no row"),
        ("clicks,current\n", "no row"),
        ("1,0.5\n0\n", "line 2.*1 cell"),
        ("1,0.5\n,0.1\n", "line 2"),
        ("1,0.5\nn/a,0.1\n", "line 2"),
        ("a,b\nn/a,0.5\n0,0.1\n", "line 2.*damaged first bin"),
        ("a,b\n#DIV/0!,#DIV/0!\n0,0.1\n", "line 2.*damaged first bin"),
        ("1;0,5\n", "decimal points"),
        ("1,nan\n", "bin 1 holds nan"),
        ("0,0.1\n1.5,0.1\n", "bin 2 holds 1.5"),
        ("0,1,0.5\n", "3 column.*2 channel"),
        ("1,0.5\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_damage_is_named(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


def test_columns_and_samples(tmp_path):
    record = read(tmp_path, ",I,n,note\n0,3.0,2,ok\n", columns=[2, 1], values="samples")
    assert (record.counts.tolist(), record.increments.tolist()) == ([[2]], [[1.5]])


def test_samples_are_never_taken_for_increments(tmp_path):
    increments, path = 0.1 * np.random.default_rng(0).normal(size=500), tmp_path / "record.npy"
    np.save(path, increments)
    assert_allclose(qht.read_record(path, dt=0.01, kinds="current").increments[:, 0], increments)
    np.save(path, increments / 0.01)
    with pytest.raises(ValueError, match="set `values`"):
        qht.read_record(path, dt=0.01, kinds="current")


def test_bad_numpy_files(tmp_path):
    path = tmp_path / "record.npy"
    np.save(path, np.arange(100))
    for content in (path.read_bytes()[:-8], b"", b"1,2,3\n4,5,6\n"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a whole NumPy array"):
            qht.read_record(path, dt=1, kinds="counts")
    np.save(path, np.array([{}]), allow_pickle=True)
    with pytest.raises(ValueError, match="not a whole NumPy array"):
        qht.read_record(path, dt=1, kinds="counts")
