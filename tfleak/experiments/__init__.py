"""Whatever takes several runs."""
