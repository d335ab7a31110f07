"""Recognises patterns among the primitives, however a model spells them, for the passes that rewrite those."""
