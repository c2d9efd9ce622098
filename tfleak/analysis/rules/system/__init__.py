"""Rules about allocators, native code and other processes."""
