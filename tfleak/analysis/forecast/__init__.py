"""Forecasts whether the job will fit, by projecting each account to the job's planned end.

`growth` and `buffers` work out what each holder will add, and `devices` sums that into one
`Projection` for the host and one for each GPU. `answer` holds a projection against its limit, and
`assemble` builds the report's `Forecast`.

Distances are in the units of `Progress.positions`: iterations of the outermost loop where those
are known, and otherwise steps or seconds. "Ahead" is always a distance from the last sample.
"""
