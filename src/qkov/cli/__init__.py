"""The command line: parse, call the library, print. torch loads only once a command runs."""
