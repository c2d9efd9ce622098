"""Looks at the interpreter, its frames and the user's source, and leaves no trace."""
