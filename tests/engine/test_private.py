"""What happens when a private interface of torch or transformers moves."""

import pytest
import torch
import transformers.utils.hub

from refgraft import RefgraftError
from refgraft.engine import private


def test_every_interface_is_there_in_the_installed_versions(caplog):
    private._warn_once.cache_clear()
    private.has_avx512_bfloat16()
    private.can_prepack(torch.float32)
    with private.without_memory_mapping(), private.without_automatic_adapter():
        assert not caplog.records


def test_an_optional_interface_that_has_moved_is_named_in_a_warning(monkeypatch, caplog):
    private._warn_once.cache_clear()
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    assert private.has_avx512_bfloat16() is False
    assert "has no torch.cpu._is_avx512_bf16_supported" in caplog.text


def test_a_needed_interface_that_has_moved_is_named_in_an_error(monkeypatch):
    monkeypatch.setattr(transformers.utils.hub, "cached_files", lambda repository, names: None)
    with pytest.raises(RefgraftError, match=r"transformers [\d.]+\S* has no .*missing_entries"):
        private.hub_file("owner/model", "config.json", None)
