"""A server and a worker that live as long as one command."""
