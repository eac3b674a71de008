"""Writing a network as files that need nothing of this package."""
