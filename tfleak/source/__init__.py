"""Answers questions about the user's source text, with LibCST. It never runs inside the job."""
