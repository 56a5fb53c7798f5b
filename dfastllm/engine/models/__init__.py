"""Checkpoints, loaded into stock transformers models."""
