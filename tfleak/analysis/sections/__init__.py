"""The parts of a report other than its findings."""
