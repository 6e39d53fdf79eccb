"""Grafts in vLLM: its plugin, its server, and its use for a run's generated passes."""
