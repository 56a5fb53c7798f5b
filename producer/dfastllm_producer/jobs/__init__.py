"""Jobs: many rows that share their settings."""
