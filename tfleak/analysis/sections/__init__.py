"""Builds the parts of a report other than its findings and its forecast.

outcome      how the job ran and ended, its environment, and the notes
memory       the split of host memory at its peak, and over the run for the chart
holders      the tables of stages and lines
call_paths   the memory by call path, for flame graphs
read_ahead   the records that pipelines have read ahead (`in_flight` in report.json)
peaks        the tensors that were live at each device's peak
savings      the changes that would lower such a peak
gpus         each GPU's memory, by NVML and by TensorFlow
stalls       the times when the job made no progress
ranks        merges the reports of a job's ranks
"""
