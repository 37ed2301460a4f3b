"""One weight layout and one forward pass."""
