import sysconfig

import pytest
import torch

from lidarpan.errors import InputError
from lidarpan.utils.devices import choose_device


@pytest.fixture
def mock_gpu(monkeypatch, tmp_path):
    """A usable sm_86 card."""
    pytest.importorskip("triton")
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr(sysconfig, "get_path", lambda *arguments: str(tmp_path))
    monkeypatch.setenv("CC", "gcc")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_80", "sm_90"])


def assert_gpu_is_rejected(cause, caplog):
    assert choose_device(None).type == "cpu"
    assert cause in caplog.text
    with pytest.raises(InputError, match=cause):
        choose_device("cuda")


@pytest.mark.parametrize("architectures", [["sm_80"], ["sm_86"], ["sm_75", "compute_75"]])
def test_supported_architecture_selects_gpu(mock_gpu, architectures, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
    assert choose_device(None).type == "cuda"


@pytest.mark.parametrize("architectures", [["sm_75"], ["sm_89", "sm_90a"], ["sm_100", "compute_120"]])
def test_unsupported_architecture_is_rejected(mock_gpu, architectures, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
    assert_gpu_is_rejected("build for sm_86", caplog)


def test_missing_compiler_is_rejected(mock_gpu, monkeypatch, caplog):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC")
    assert_gpu_is_rejected("needs gcc", caplog)


def test_missing_python_header_is_rejected(mock_gpu, tmp_path, caplog):
    (tmp_path / "Python.h").unlink()
    assert_gpu_is_rejected("python3-dev", caplog)
