"""From the hub, a folder or a `transformers` model to the one layout."""
