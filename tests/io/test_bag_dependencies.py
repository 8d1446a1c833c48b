"""Reading a bag where its optional packages are not installed, as on Python 3.15."""

import sys

from tests.support.ros_recordings import RecordingBuilder


def test_infer_prints_the_install_command_for_missing_bag_packages(lidarpan, tmp_path, monkeypatch):
    path = RecordingBuilder("ros1").save(tmp_path)
    for package in ("lz4", "rosbags"):
        monkeypatch.setitem(sys.modules, package, None)
    status, _, errors = lidarpan("infer", path)
    assert status == 1 and "pip install lz4 rosbags" in " ".join(errors.split())
