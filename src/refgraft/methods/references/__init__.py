"""Where honest activations come from. Each kind yields an axis, and a loss to select by."""
