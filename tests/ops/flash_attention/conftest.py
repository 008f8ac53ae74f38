import pytest

from despina.ops.flash_attention import custom_ops


@pytest.fixture
def two_sms(monkeypatch):
    """A small problem then gets the schedule that a large one gets on a real card."""
    device_info = custom_ops.device_info
    monkeypatch.setattr(
        custom_ops, "device_info", lambda device: (found := device_info(device)) and found._replace(sms=2)
    )
