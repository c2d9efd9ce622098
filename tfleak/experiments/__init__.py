"""Experiments that start jobs to answer a question: doctor, forecast, repro, scenario, verify."""
