"""Records in files. Each format gives a `Table`, and `reading.py` makes a record of it."""

from qhtjax.records.files.native import write_record
from qhtjax.records.files.reading import Pieces, read_array, read_pieces, read_record

__all__ = ["Pieces", "read_array", "read_pieces", "read_record", "write_record"]
