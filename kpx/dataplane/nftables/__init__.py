"""The nftables back end: fixed rules, with Services as elements of sets and maps."""
