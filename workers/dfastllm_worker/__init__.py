"""The worker: it claims requests, denoises them and publishes their answers."""
