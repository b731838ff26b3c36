"""Lean Kubernetes objects, and their two sources: the API server and manifest files."""
