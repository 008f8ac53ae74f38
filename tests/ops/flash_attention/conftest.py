import pytest

from despina.ops.flash_attention import operators


@pytest.fixture
def two_sms(monkeypatch):
    """A small problem then gets the schedule that a large one gets on a real card."""
    device_info = operators.device_info
    monkeypatch.setattr(
        operators, "device_info", lambda device: (found := device_info(device)) and found._replace(sms=2)
    )
