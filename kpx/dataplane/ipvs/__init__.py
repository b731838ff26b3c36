"""The IPVS back end. IPVS balances; nftables still filters, refuses and masquerades in front of it."""
