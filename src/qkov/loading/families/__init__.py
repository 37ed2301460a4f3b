"""One converter for each family: `PREFIX`, `read_config` and `read_weights`."""
