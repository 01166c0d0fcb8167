"""The configuration file: TOML in, a checked `Config` out."""

from xce.model.configfile.reader import read_cluster_config, read_config
from xce.model.configfile.times import parse_duration
from xce.text import nearest

__all__ = ["nearest", "parse_duration", "read_cluster_config", "read_config"]
