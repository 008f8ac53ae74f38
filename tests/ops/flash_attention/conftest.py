import pytest

from despina.ops.flash_attention import operators


@pytest.fixture
def two_sms(monkeypatch):
    """A small problem then gets the schedule that a large one gets on a real card."""
    machine_of = operators.machine_of
    monkeypatch.setattr(operators, "machine_of", lambda device: (found := machine_of(device)) and found._replace(sms=2))
