"""Reaching the Redis that holds a queue: alone, behind Sentinel, or in a Cluster."""
