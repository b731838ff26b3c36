"""Flags and KubeProxyConfiguration, merged into one frozen value."""

from kpx.config.load import config_changed, load_settings
from kpx.config.settings import Settings

__all__ = ["Settings", "config_changed", "load_settings"]
