"""Questions, the conditions they are put under, and the pairs that result."""
