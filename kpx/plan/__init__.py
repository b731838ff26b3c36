"""Pure functions from Kubernetes objects to frontends and findings. Every Kubernetes rule lives here."""
