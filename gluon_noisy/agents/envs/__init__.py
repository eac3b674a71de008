"""Any Gymnasium environment, seen as array observations and numbered actions."""
