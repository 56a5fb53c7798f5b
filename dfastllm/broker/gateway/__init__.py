"""What gateways keep in Redis beside the queue."""
