"""Redacts recordings so that they can be shared, and writes and reads a bundle's zip."""
