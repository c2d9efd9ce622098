"""Books in which each byte has one account, and the shape of each account over the run."""
