"""The configuration file: TOML in, a checked `Config` out."""

from xce.config.loading import read_cluster_config, read_config
from xce.config.times import parse_duration

__all__ = ["parse_duration", "read_cluster_config", "read_config"]
