"""A real kind cluster, and the tests that need one. docs/testing.md says more."""
