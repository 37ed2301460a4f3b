"""Low-rank algebra and the matrix products under it."""
