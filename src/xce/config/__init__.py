"""The configuration file: its keys (`schema`), and loading it from TOML into a checked `Config` (`loading`)."""

from xce.config.loading import read_cluster_config, read_config
from xce.config.times import parse_duration

__all__ = ["parse_duration", "read_cluster_config", "read_config"]
