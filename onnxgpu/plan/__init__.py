"""The Plan: plain data that the planner writes and the executor reads."""
