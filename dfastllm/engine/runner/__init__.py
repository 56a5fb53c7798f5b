"""One forward pass: its inputs, the device that runs it, and the sampler."""
