"""The command line. Commands import their work only when they run, so that --help is quick."""
