"""Grafting and its rivals, one file each, behind the interface in `base`."""
