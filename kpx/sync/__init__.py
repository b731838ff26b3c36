"""From changed objects to the smallest change in the kernel."""
