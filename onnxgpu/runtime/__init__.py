"""Runs a Plan: the devices, their compilers and cache, and the executor."""
