"""Attention and its relatives. Heads are laid out as [batch, head, position, feature] throughout."""
