"""Analyses of weights alone."""
