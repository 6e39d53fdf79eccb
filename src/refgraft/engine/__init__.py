"""Loading, tokenising, packing and running: all that knows of devices and architectures."""
