"""Inputs and outputs as people have them: files, literals and generated values, checked against a model."""
