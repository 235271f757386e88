"""Fixtures of the attention tests."""

import pytest

from torch_hopper.specs.attention import rules


@pytest.fixture
def force(monkeypatch):
    def set_rules(**answers):
        for name, answer in answers.items():
            monkeypatch.setattr(rules, name, lambda *_, answer=answer: answer)

    return set_rules
