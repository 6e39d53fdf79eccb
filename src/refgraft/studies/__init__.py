"""Experiments that go beyond one audit."""
