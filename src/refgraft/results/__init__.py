"""Results as plain data, their statistics and their folders. Nothing here imports torch."""
