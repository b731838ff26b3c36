"""A Kubernetes Service proxy for nftables and IPVS."""

__version__ = "0.2.0"
