"""One run, from starting the job to writing its report."""
