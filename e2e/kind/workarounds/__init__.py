"""What a machine with no image registry, no systemd in containers and a limited root needs, and why."""
