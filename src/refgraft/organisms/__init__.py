"""Models with known ground truth: ones that sandbag, and ones that do not."""
