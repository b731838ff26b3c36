"""The commands. Each module holds one, and is imported only when it is needed."""
