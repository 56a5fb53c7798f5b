"""The KV cache: which slots each sequence holds, and what it shares."""
