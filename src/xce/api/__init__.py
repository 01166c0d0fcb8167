"""The Python API. Its public names are those of `xce.__all__`."""
