"""The claims of the two papers, each a measurement with a threshold."""
