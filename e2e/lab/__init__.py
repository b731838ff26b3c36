"""A small cluster made of network namespaces. docs/testing.md draws it."""
