"""Loads and reads the native ledger, whose C source is in tfleak/native/."""
