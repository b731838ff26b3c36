"""Flags and KubeProxyConfiguration, merged into one frozen value."""
