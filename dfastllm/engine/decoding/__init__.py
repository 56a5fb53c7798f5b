"""From logits to committed tokens and text."""
