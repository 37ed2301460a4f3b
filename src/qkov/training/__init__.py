"""Training small models, and measuring them as they learn."""
