"""The queue in Redis: its keys, its wire format and its transitions."""
