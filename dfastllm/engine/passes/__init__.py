"""From the running choices to one forward pass: caches, reuse, and what fits."""
