"""Job files, read and written."""
