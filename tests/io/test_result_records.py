"""A result is matched to a scan by name only if it was not predicted from a different scan."""

import pytest

from lidarpan.errors import FileError
from lidarpan.io.result_records import ResultIndex, ResultRecord, ResultSource


def test_result_of_another_drive_is_not_matched_by_name(tmp_path):
    for drive, content in (("first", b"1234"), ("copy", b"1234"), ("second", b"5678")):
        (tmp_path / drive).mkdir()
        (tmp_path / drive / "000000.bin").write_bytes(content)
    record = ResultRecord(ResultSource(str((tmp_path / "first" / "000000.bin").resolve())), {})
    (tmp_path / "000000.json").write_text(record.to_json()[:-1] + ',\n"boxes": []}')
    results = ResultIndex(tmp_path)
    for drive in ("first", "copy"):
        assert results.find_name(tmp_path / drive / "000000.bin", "000000") == "000000"
    with pytest.raises(FileError, match=r"predicted from .*first.* differs from .*second"):
        results.find_name(tmp_path / "second" / "000000.bin", "000000")
