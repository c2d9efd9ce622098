"""Records what was live at each device's fullest moment. `tfleak.resolve.peaks` names it."""
