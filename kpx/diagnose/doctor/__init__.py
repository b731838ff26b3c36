"""`kpx doctor`: whether this node can run kpx, and what else on it gets in the way."""
