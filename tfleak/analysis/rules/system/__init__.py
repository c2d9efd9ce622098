"""Allocators, native code and other processes."""
