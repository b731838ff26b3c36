"""YAML and JSON files, read as Kubernetes reads them, with positions and limits."""
