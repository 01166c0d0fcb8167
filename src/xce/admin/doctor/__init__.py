"""The checks of `xce doctor`. They change nothing, and each that fails names its fix."""
