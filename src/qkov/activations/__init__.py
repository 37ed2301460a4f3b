"""Analyses that run the model on tokens."""
