"""End-to-end tests: real packets, a real kernel and a real API server, in sealed namespaces."""
