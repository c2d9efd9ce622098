"""The command line. Commands import their work only when they run, so that --help is quick.

`main` loads each command from the module of the same name. The commands share three modules:
`options` parses arguments, `messages` prints, and `gates` decides --fail-on and --fail-over.
"""
