"""The command line. Commands import their work only when they run, so that --help is quick.

`main` loads each command from the module of the same name. The commands share four modules:
`options` parses arguments, `messages` prints, `confirmation` asks before a job is run again, and
`gates` decides --fail-on and --fail-over.
"""
