"""The same few checks from real pods in a kind cluster, and in the lab. docs/deploy.md says more."""
