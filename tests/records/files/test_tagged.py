import struct

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import qhtjax as qht
from tests.support import EMITTER, needs_emitter

OVERFLOW, SPECIAL = 0xFE000000, 1 << 31


def write_ptu(path, mode, words, **more):
    """A HydraHarp file, after PicoQuant's description of the format."""
    tags = {
        "Measurement_Mode": mode,
        "TTResultFormat_TTTRRecType": 0x01010004 | mode << 8,
        "TTResultFormat_BitsPerRecord": 32,
        "TTResult_NumberOfRecords": len(words),
        "MeasDesc_GlobalResolution": 1e-12,
    }
    content = b"PQTTTR\0\0" + b"1.0.00\0\0"
    for name, value in (tags | more | {"Header_End": 0}).items():
        kind, code = ("d", 0x20000008) if isinstance(value, float) else ("q", 0x10000008)
        content += struct.pack(f"<32siI{kind}", name.encode(), -1, code, value)
    path.write_bytes(content + np.array(words, "<u4").tobytes())
    return path


def test_t2_records(tmp_path):
    words = [5, 1 << 25 | 9, SPECIAL | 2 << 25 | 10, OVERFLOW | 10**7, 7]  # the third is a marker
    path = write_ptu(tmp_path / "a.ptu", 2, words, TTResult_StopAfter=400_000)
    tags = qht.read_record(path, time_unit=1e6)
    assert (tags.ticks.tolist(), tags.channels.tolist()) == ([5, 9, 10**7 * 2**25 + 7], [0, 1, 0])
    assert_allclose([tags.duration, tags.resolution], [4e8, 1e-6])
    assert qht.read_record(path, dt=200).counts.tolist() == [[1, 1], [1, 0]]


def test_sync_pulses_are_not_taken_for_the_first_detector(tmp_path):
    path = write_ptu(tmp_path / "a.ptu", 2, [5, SPECIAL | 8, 9])
    with pytest.raises(ValueError, match="channels sync, 0"):
        qht.read_record(path)
    assert qht.read_record(path, columns=[0]).ticks.tolist() == [5, 9]
    assert qht.read_record(path, columns=["sync", 0]).channels.tolist() == [1, 0, 1]


def test_t3_records_keep_picoseconds_for_hours(tmp_path):
    words = [3 << 10 | 2, *[OVERFLOW | 1000] * 10**6, 1 << 25 | 1 << 10 | 2]
    resolutions = {"MeasDesc_GlobalResolution": 12500.5e-12, "MeasDesc_Resolution": 5e-12}
    tags = qht.read_record(write_ptu(tmp_path / "a.ptu", 3, words, **resolutions))
    assert tags.ticks[0] == 25001 + 15
    assert abs(tags.ticks[1] - ((1024 * 10**9 + 2) * 25001 // 2 + 5)) <= 2  # the period's rounding


def test_bad_ptu_files(tmp_path):
    path = write_ptu(tmp_path / "a.ptu", 2, [5, 6, 7])
    with pytest.raises(ValueError, match="currents or outcomes are wanted"):
        qht.read_record(path, kinds=["current"])
    with pytest.raises(ValueError, match="read whole"):
        qht.read_pieces(path)
    whole = path.read_bytes()
    for content in (whole[:-4], whole[:100], whole[:20], b"1,2,3\n"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a whole PicoQuant"):
            qht.read_record(path)


@needs_emitter
def test_the_measured_photons_give_the_published_counts():
    tags = qht.read_record(EMITTER.with_name("photons_t2.ptu"))
    assert (np.bincount(tags.channels).tolist(), tags.duration) == ([159_298, 224_721], 1)
    assert_allclose(tags.shortest_gaps(), 78e-9, rtol=0.02)
    counts = qht.read_record(EMITTER, dt=1e-6, kinds="counts").counts
    assert_array_equal(tags.window(0, 0.1).merge().bin(1e-6).counts, counts)


def test_tables_of_tags(tmp_path):
    options = {"values": "tags", "time_unit": 1e-12}
    (path := tmp_path / "a.csv").write_text("channel,time\n1,150\n2,420\n1,430\n")
    tags = qht.read_record(path, columns=[2, 1], duration=1e-9, **options)
    assert (tags.ticks.tolist(), tags.channels.tolist()) == ([150, 420, 430], [1, 0, 1])
    with pytest.raises(ValueError, match="`time_unit`"):
        qht.read_record(path, values="tags")
    path.write_text("0.25\n0.75\n")
    assert_allclose(qht.read_record(path, values="tags", time_unit=2).times, [0.5, 1.5])
    np.save(path := tmp_path / "a.npy", ticks := np.array([3, 2**55 + 1]))
    assert_array_equal(qht.read_record(path, **options).ticks, ticks)
    np.save(path, 10**6 + np.arange(20))
    with pytest.raises(ValueError, match="`start`"):
        qht.read_record(path, **options)
    assert qht.read_record(path, start=1e-6, **options).ticks[-1] == 19


@pytest.mark.parametrize("between", ["", "# paused\n"])
def test_text_holds_picoseconds_for_days(tmp_path, between, monkeypatch):
    monkeypatch.setattr("qhtjax.records.files.text._BLOCK", 40)
    ticks = [2**k + 1 for k in range(59)]
    rows = "".join(f"{x},0\n{between}" for x in ticks)
    (path := tmp_path / "a.csv").write_text("time,channel\n" + rows)
    assert qht.read_record(path, values="tags", time_unit=1e-12).ticks.tolist() == ticks


@pytest.mark.parametrize(
    "table, options, message",
    [
        ([[5, 0], [9, 1], [2, 0]], {}, "Click 3 is earlier"),
        (np.linspace(0, 1e4, 10**6, dtype=np.float32), {}, "lost digits"),
        ([[5, 0], [9, 1]], {"columns": [1, 2]}, "those with clicks are 0, 1"),
        ([5, 9], {"start": 1e300}, "beyond 2⁶³"),
    ],
)
def test_tags_that_would_mislead_are_refused(tmp_path, table, options, message):
    np.save(path := tmp_path / "a.npy", table)
    with pytest.raises(ValueError, match=message):
        qht.read_record(path, values="tags", time_unit=1e-12, **options)
