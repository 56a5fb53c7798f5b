"""Attention, and faster forms of the stock layers."""
