"""`kpx run`: the threads, and the loop that joins them."""
