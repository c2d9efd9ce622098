"""Hooks TensorFlow and Keras, and describes what the job builds with them.

This package relies on their private names, and links the upstream source of each. The links are to
TensorFlow 2.15 and Keras 2.15. Where a name differs in other versions, the code tries each one.
"""
