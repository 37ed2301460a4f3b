"""Tokens, batches of text and corpus files."""
