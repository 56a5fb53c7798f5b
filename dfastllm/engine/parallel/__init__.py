"""Tensor parallelism: one model, split over several processes of one host."""
