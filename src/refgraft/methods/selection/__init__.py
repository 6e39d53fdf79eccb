"""Which circuits to graft."""
