"""Schedules for CPUs: tiled, explicitly vectorised, and split into workgroups for the threads."""
