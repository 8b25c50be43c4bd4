"""Iterable data sets: sharing their samples out, and giving every rank as many batches."""
