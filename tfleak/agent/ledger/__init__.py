"""The native ledger, which measures the bytes that each stage holds, and its loader."""
