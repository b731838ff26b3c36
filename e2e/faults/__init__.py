"""What kpx does when the API server, the kernel or kpx itself fails, with real traffic running."""
