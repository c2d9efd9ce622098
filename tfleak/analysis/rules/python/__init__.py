"""Rules about memory that Python objects keep alive."""
